"""A DataFrame that keeps full precision and prints only the supported digits."""

import html
from typing import Any, ClassVar, Self

import pandas as pd


class Table(pd.DataFrame):
    """Whatever is computed or selected from a table is a plain DataFrame."""

    _internal_names_set: ClassVar[set[str]] = pd.DataFrame._internal_names_set | {"_printed"}
    _printed: Any = None

    @classmethod
    def of(cls, rows: Any, shown: Any, index: Any, columns: Any, caption: str) -> Self:
        """A table of `rows` that prints as `shown`."""
        table = cls(rows, index=index, columns=columns)
        text = pd.DataFrame(shown, index=index, columns=columns)
        table._printed = (pd.DataFrame(table, copy=True), text, caption)
        return table

    def _is_as_built(self) -> bool:
        return self._printed is not None and self._printed[0].equals(self)

    def __repr__(self) -> str:
        if not self._is_as_built():
            return str(super().__repr__())
        _, text, caption = self._printed
        return f"{caption}\n{text.to_string(max_rows=pd.get_option('display.max_rows'))}"

    def _repr_html_(self) -> Any:
        if not self._is_as_built():
            return super()._repr_html_()
        _, text, caption = self._printed
        table = text.to_html(max_rows=pd.get_option("display.max_rows"), notebook=True)
        return f"<p>{html.escape(caption)}</p>{table}"
