"""Numbers with the digits that the draws support, as text and as HTML."""

import html
import math
from collections.abc import Sequence

from numpyro_fiducial import results

_MAX_ROWS = 40


def digits(value: float, mcse: float = 0.0, width: float = math.inf) -> str:
    """`value` down to the first digit that `mcse` leaves in doubt.

    With no Monte Carlo error it has six significant digits, and more if that is what it takes to
    show `width`, the size of the differences that matter, to four.
    """
    if isinstance(value, complex):
        sign = "-" if value.imag < 0 else "+"
        return f"{digits(value.real, mcse, width)}{sign}{digits(abs(value.imag), mcse, width)}j"
    if value == 0 or not math.isfinite(value):
        return f"{value + 0.0:g}"
    first = math.floor(math.log10(abs(value)))
    if mcse == 0:
        extra = first - math.floor(math.log10(width)) + 4 if 0 < width < math.inf else 0
        return f"{value:.{min(max(6, extra), 17)}g}"
    last = math.floor(math.log10(mcse)) if math.isfinite(mcse) else first - 1
    last = max(min(last, first), first - 16)
    if -5 < first < 6 or (first > 0 >= last):
        return f"{round(value, -last):.{max(-last, 0)}f}"
    return f"{value:.{first - last}e}"


def data_note(idata: results.InferenceData) -> str:
    """How many values were observed and censored, or "" if the result does not say."""
    attrs = results.read_attrs(idata)
    if "num_observed" not in attrs:
        return ""
    return f"{attrs['num_observed']} observed, {attrs.get('num_censored', 0)} censored"


class Printable:
    """A record that prints as a titled table, in a terminal and in a notebook."""

    def _table(self) -> tuple[str, list[list[str]], Sequence[str]]:
        """The title, the rows with their header first, and notes."""
        raise NotImplementedError

    def _shown(self) -> tuple[str, list[list[str]], list[str]]:
        title, rows, notes = self._table()
        if len(rows) > _MAX_ROWS + 1:
            rows = [*rows[:11], ["..."] * len(rows[0]), *rows[-10:]]
        return title, rows, [note for note in notes if note]

    def __repr__(self) -> str:
        title, rows, notes = self._shown()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join([title, *lines, *notes])

    def _repr_html_(self) -> str:
        title, rows, notes = self._shown()
        lines = [
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
        ]
        table = f"<table><caption>{html.escape(title)}</caption>{''.join(lines)}</table>"
        return table + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
