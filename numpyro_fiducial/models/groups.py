"""Grouped data: labelled raw values, or each group's reported mean, standard error and df."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_aligned, clean
from numpyro_fiducial.models import ready
from numpyro_fiducial.models.location import Report
from numpyro_fiducial.numerics.arrays import library_of

# The dimension has its own name, since `group` is an argument with one value for each row.
LABEL = "label"
DIMS = dict.fromkeys(("sizes", "mean", "se", "df"), LABEL)


def prepare(
    group: Any = None, y: Any = None, *, mean: Any = None, se: Any = None, df: Any = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Codes and sizes in place of labels; or else the reports, as vectors."""
    given = {"y": y, "mean": mean, "se": se, "df": df}
    check_aligned({"group": group} | given)
    values = {name: np.asarray(clean(name, v)) for name, v in given.items() if v is not None}
    if df is None and (mean is not None or se is not None or group is None):
        raise FiducialError("Pass either `group` and `y`, or all of `mean`, `se` and `df`.")
    if df is not None:
        return _reports(group, values, mean)
    codes, labels = _encode(group)
    if y is not None and values["y"].shape != codes.shape:
        raise FiducialError(
            f"`group` has {len(codes)} labels but `y` has shape {values['y'].shape}. Give one "
            "label for each value."
        )
    arguments = {"group": codes, "sizes": np.bincount(codes), "y": values.get("y")}
    return arguments | ({} if y is None else {"y": 1.0 * values["y"]}), {LABEL: labels}


def _reports(group: Any, values: dict[str, np.ndarray], mean: Any) -> tuple[Any, Any]:
    if "y" in values:
        raise FiducialError("Pass either `group` and `y`, or all of `mean`, `se` and `df`.")
    shape = values.get("mean", values["df"]).shape
    if values["df"].ndim == 0:
        values["df"] = np.full(shape, values["df"])
    shapes = {name: value.shape for name, value in values.items()}
    if len(shape) != 1 or set(shapes.values()) != {shape}:
        raise FiducialError(f"Give one `mean`, `se` and `df` for each group; got shapes {shapes}.")
    if group is None:
        group = mean.index if hasattr(mean, "iloc") else np.arange(shape[0])
    codes, labels = _encode(group)
    if codes.shape != shape or len(labels) < len(codes):
        raise FiducialError("Reported results need one distinct label in `group` for each mean.")
    return {name: 1.0 * value for name, value in values.items()}, {LABEL: labels[codes]}


def _encode(group: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among the distinct labels, which are sorted where they can be."""
    import pandas as pd

    items = group if isinstance(group, list | tuple) else np.asarray(group)
    if isinstance(items, np.ndarray) and items.ndim != 1:
        raise FiducialError(f"`group` has shape {items.shape}. Give one label for each value.")
    try:
        codes, labels = pd.factorize(pd.Series(items), sort=True)
    except TypeError:
        raise FiducialError("`group` must hold labels, such as names or numbers.") from None
    if not len(codes) or (codes < 0).any():
        where = f"missing at position {np.argmin(codes)}" if len(codes) else "empty"
        raise FiducialError(f"`group` is {where}. Give every value a label.")
    distinct = np.asarray(labels)
    if distinct.dtype.kind not in "iuf":
        distinct = np.array([str(label) for label in labels])
    if len(set(distinct)) < len(distinct):
        raise FiducialError("`group` has different labels that print alike. Give them one type.")
    return np.asarray(codes), distinct


def means_and_squares(y: Any, group: Any, sizes: Any) -> tuple[Any, Any]:
    """Each group's mean, and its sum of squared deviations, which is zero if it is constant."""

    def totals(values: Any) -> Any:
        if library_of(values) is np:
            return np.bincount(group, values)
        return jnp.bincount(group, values, length=len(sizes))

    first = y[np.unique(group, return_index=True)[1]]
    shifted = y - first[group]
    means = totals(shifted) / sizes
    return first + means, totals((shifted - means[group]) ** 2)


def reports(observed: Mapping[str, Any], group: Any = None, sizes: Any = None, **_: Any) -> Any:
    """The statistics `mean` and `se` of each group."""
    if "y" not in observed:
        return dict(observed)
    means, squares = means_and_squares(observed["y"], group, sizes)
    return {"mean": means, "se": (squares / (sizes * (sizes - 1))) ** 0.5}


def checked_reports(**arguments: Any) -> Report:
    """The reports of all groups, each of which must show its own spread."""
    if "sizes" in arguments:
        ready.check_size("y", arguments["y"], 2)
        if (sizes := arguments["sizes"]).min() < 2:
            raise FiducialError(
                f"The group at position {sizes.argmin()} among the sorted labels has one value, "
                "which says nothing about its own spread. Drop it, or use `random_effects`."
            )
        report = Report(**reports(arguments, **arguments), df=sizes - 1.0)
    else:
        report = Report(*map(arguments.get, Report._fields))
        ready.check_size("mean", report.mean, 1)
        ready.check_size("se", report.se, 1)
    if (bad := np.flatnonzero((report.se <= 0) | (report.df < 1))).size:
        raise FiducialError(
            f"The group at position {bad[0]} has the standard error {report.se[bad[0]]} and "
            f"{report.df[bad[0]]} degrees of freedom. Each needs `se` > 0, so values that are not "
            "all equal, and `df` >= 1."
        )
    return report


def sigma_laws(report: Report) -> list[Any]:
    """The exact law of each group's own standard deviation."""
    return [Report(*one).laws()["sigma"] for one in zip(*report, strict=True)]
