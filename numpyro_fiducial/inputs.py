"""Arguments as users pass them, turned into clean arrays or refused."""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import jax
import numpy as np

from numpyro_fiducial.errors import FiducialError

_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}
_NUMBERS = (numbers.Number, np.bool_)


def clean(name: str, value: Any, *, finite: bool = True) -> Any:
    """One model argument, as the engine traces it.

    Python ints, bools, strings, None and callables are static, and come back unchanged, as do JAX
    tracers and objects that are not data. Floats and array-likes become a fresh NumPy array of
    float64, complex128, int64 or bool. Dicts and ragged lists are cleaned entry by entry.

    Parameters
    ----------
    name
        The argument's name, for error messages.
    value
        The argument.
    finite
        If False, NaN and infinity are allowed.
    """
    if type(value) is np.ndarray:
        return _clean_array(name, value, finite)
    if value is None or isinstance(value, int | str | bytes | jax.core.Tracer):
        return value
    if isinstance(value, np.timedelta64 | np.datetime64):
        return _clean_array(name, np.asarray(value), finite)
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, dict):
        return {key: clean(f"{name}[{key!r}]", item, finite=finite) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return _clean_sequence(name, value, finite)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    if isinstance(value, np.ma.MaskedArray):
        _refuse_first(name, np.ma.getmaskarray(value), "is masked")
        return _clean_array(name, np.asarray(value), finite)
    if isinstance(value, _NUMBERS) or _is_missing(value) or _is_array_like(value):
        return _clean_array(name, np.asarray(value), finite)
    if isinstance(value, set | frozenset | Iterator):
        raise FiducialError(f"`{name}` is a {type(value).__name__}. Pass a list or an array.")
    return value


def _is_array_like(value: Any) -> bool:
    return not callable(value) and (hasattr(value, "__array__") or hasattr(value, "buffer_info"))


def _is_missing(value: Any) -> bool:
    return value is None or value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType")


def _clean_sequence(name: str, value: Any, finite: bool) -> Any:
    if hasattr(value, "_fields"):  # a named tuple is a record, not a vector
        pairs = zip(value._fields, value, strict=True)
        return type(value)(*(clean(f"{name}.{key}", item, finite=finite) for key, item in pairs))
    kinds = set(map(type, value))
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return _clean_array(name, np.array(value), finite)
    if all(isinstance(item, (*_NUMBERS, str, bytes)) or _is_missing(item) for item in value):
        return _clean_array(name, np.array(value, dtype=object), finite)
    items = [clean(f"{name}[{index}]", item, finite=finite) for index, item in enumerate(value)]
    if all(isinstance(item, np.ndarray | int) for item in items):  # noqa: SIM102
        if len({np.shape(item) for item in items}) == 1:
            return np.array(items)
    return tuple(items) if isinstance(value, tuple) else items


def _clean_array(name: str, array: np.ndarray, finite: bool) -> np.ndarray:
    if array.size == 0:
        raise FiducialError(f"`{name}` is empty (shape {array.shape}). Pass at least one value.")
    if array.dtype.kind in "OUST":
        array = _numbers_from_objects(name, array)
    kind = array.dtype.kind
    if kind not in _WIDEST:
        if not jax.dtypes.issubdtype(array.dtype, np.floating):
            raise FiducialError(
                f"`{name}` holds values of type {array.dtype}, not numbers. Convert them first; "
                "for dates and durations, choose a unit such as days."
            )
        kind = "f"  # bfloat16 and its relatives
    if kind == "u" and array.max() > np.iinfo(np.int64).max:
        kind = "f"
    copy: np.ndarray = np.array(array, dtype=_WIDEST[kind], order="C")
    if finite and kind in "fc" and not np.isfinite(copy).all():
        _refuse_first(name, np.isnan(copy), "is NaN or missing")
        _refuse_first(name, np.isinf(copy), "is infinite")
    return copy


def _numbers_from_objects(name: str, array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    for index, item in enumerate(items):
        if isinstance(item, _NUMBERS):
            continue
        where = _position(name, index, array.shape)
        if _is_missing(item):
            raise FiducialError(f"{where} is missing ({item}). Drop or fill that entry.")
        what = "text" if isinstance(item, str | bytes) else f"a {type(item).__name__}"
        raise FiducialError(f"{where} is {what} ({item!r:.40}), not a number. Convert it first.")
    converted = np.array(items)
    if converted.dtype == object:  # Decimal, Fraction, or an int beyond 64 bits
        real = all(isinstance(item, numbers.Real | Decimal | np.bool_) for item in items)
        converted = converted.astype(float if real else complex)
    return converted.reshape(array.shape)


def _position(name: str, flat_index: int, shape: tuple[int, ...]) -> str:
    if not shape:
        return f"`{name}`"
    index = ", ".join(str(i) for i in np.unravel_index(flat_index, shape))
    return f"`{name}` at position {index}" if len(shape) == 1 else f"`{name}` at position ({index})"


def _refuse_first(name: str, bad: np.ndarray, fault: str) -> None:
    count = np.count_nonzero(bad)
    if count:
        others = f" (so are {count - 1} more)" if count > 1 else ""
        raise FiducialError(
            f"{_position(name, int(np.argmax(bad)), bad.shape)} {fault}{others}. "
            "Drop or correct such entries, along with the matching rows of the other arguments."
        )


def check_aligned(arguments: Mapping[str, Any]) -> None:
    """Refuse labelled arguments whose rows carry the same labels in different orders.

    Rows are paired by position, whereas pandas and xarray would pair these by label.
    """
    labelled = [
        (name, labels)
        for name, value in arguments.items()
        if (labels := _row_labels(value)) is not None
    ]
    for position, (name, labels) in enumerate(labelled):
        for other, other_labels in labelled[:position]:
            if len(labels) != len(other_labels) or labels.equals(other_labels):
                continue
            if set(labels) == set(other_labels):
                raise FiducialError(
                    f"`{other}` and `{name}` have the same index labels in different orders, so "
                    "it is unclear which rows belong together. Reindex one like the other, or "
                    "pass `.to_numpy()` to pair the rows by position."
                )


def _row_labels(value: Any) -> Any:
    # An object of either library exists only once the library has been imported.
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    if pandas and isinstance(value, pandas.Series | pandas.DataFrame):
        return value.index
    if xarray and isinstance(value, xarray.DataArray) and value.ndim:
        return value.indexes.get(value.dims[0])
    return None


def as_key(rng_key: Any) -> np.ndarray:
    """The two uint32 words of an int seed, or of a typed or legacy JAX key."""
    if isinstance(rng_key, numbers.Integral) and not isinstance(rng_key, bool):
        seed = int(rng_key)
        if not -(2**63) <= seed < 2**64:
            raise FiducialError(f"`rng_key` must fit in 64 bits, but is {seed}.")
        # A seed that fits in 32 bits gives the key that JAX makes of it by default.
        high = 0 if -(2**31) <= seed < 0 else (seed >> 32) & 0xFFFFFFFF
        return np.array([high, seed & 0xFFFFFFFF], np.uint32)
    if isinstance(rng_key, jax.core.Tracer):
        raise FiducialError("`rng_key` is traced. Under `jit` or `vmap`, use `.sampler`.")
    if isinstance(rng_key, jax.Array) and jax.dtypes.issubdtype(rng_key.dtype, jax.dtypes.prng_key):
        rng_key = jax.random.key_data(rng_key)
    if isinstance(rng_key, jax.Array | np.ndarray):
        if rng_key.shape == (2,) and rng_key.dtype == np.uint32:
            return np.array(rng_key)
        if rng_key.shape == () and rng_key.dtype.kind in "iu":
            return as_key(int(rng_key))
    raise FiducialError(
        f"`rng_key`, the first argument, must be an int or one JAX key, but is {rng_key!r:.60}."
    )


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def check_probability(name: str, value: Any) -> float:
    """`value` as a float, which must lie strictly between 0 and 1."""
    value = _scalar(value)
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise FiducialError(
            f"`{name}` must be a number strictly between 0 and 1, such as 0.95, but is {value!r}."
        )
    return float(value)


def check_count(name: str, value: Any, *, least: int = 1) -> int:
    """`value` as an int, which must be a whole number of at least `least`."""
    value = _scalar(value)
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or value < least:
        raise FiducialError(f"`{name}` must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuse a `value` that is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise FiducialError(f"`{name}` must be one of {list(choices)}, but is {value!r}.")


def check_between(name: str, value: Any, low: float = -np.inf, high: float = np.inf) -> float:
    """`value` as a float, which must lie strictly between `low` and `high`."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iuf" or not low < value < high:
        raise FiducialError(
            f"`{name}` must be one number strictly between {low} and {high}, but is {value!r}."
        )
    return float(value)
