"""The one place that knows ArviZ: arrays into labelled results, and back.

A result is an `arviz.InferenceData` under ArviZ 0.x and an `xarray.DataTree` under 1.x.
"""

import functools
import importlib.metadata
import json
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.version import __version__

InferenceData: TypeAlias = Any
Groups: TypeAlias = Mapping[str, Mapping[str, Any]]
Dims: TypeAlias = Mapping[str, Sequence[str | None]]

FORMAT_VERSION = 1

_DRAWN = frozenset(
    {
        "posterior",
        "sample_stats",
        "noise",
        "posterior_predictive",
        "log_likelihood",
        "bounds",
        "alternatives",
    }
)
_WITH_ENDS = frozenset({"bounds", "moments", "edges", "edge_pvalues"})
# Elsewhere a size may rightly differ from the fit's, as in a prediction at new rows.
_STRICT = frozenset({"posterior", "observed_data"})
_SITE = "site_name"  # the attribute that keeps a name which netCDF cannot hold


@functools.cache
def arviz() -> ModuleType:
    """The ArviZ module, imported on first use and without its daily notice."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz

    return arviz


@functools.cache
def _uses_trees() -> bool:
    return not importlib.metadata.version("arviz").startswith("0.")


def build(
    groups: Groups,
    *,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    variable_attrs: Groups | None = None,
) -> InferenceData:
    """A result that holds these arrays, without copying them.

    Parameters
    ----------
    groups
        Arrays by group and variable. Empty groups are left out.
    dims
        Each variable's own dimensions, without chain, draw and end. None stands for ArviZ's
        default name.
    coords
        Labels by dimension.
    attrs
        Attributes of the posterior group. The library and format versions are added.
    variable_attrs
        Attributes by group and variable.
    """
    datasets = _datasets(
        groups, dims or {}, coords or {}, {}, variable_attrs or {}, bool(groups.get("bounds"))
    )
    stamp = {
        "inference_library": "numpyro_fiducial",
        "inference_library_version": __version__,
        "version": __version__,
        "format_version": FORMAT_VERSION,
    }
    for group in ["posterior"] if "posterior" in datasets else datasets:
        datasets[group].attrs = _savable(stamp | dict(attrs or {}))
    return _assemble(datasets)


def extend(
    idata: InferenceData,
    groups: Groups,
    *,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    variable_attrs: Groups | None = None,
    drop: Sequence[str] = (),
) -> InferenceData:
    """A new result with more variables or groups; `idata` is untouched.

    A variable replaces one of the same name, and keeps that name's dimensions unless `dims` gives
    others. The groups named in `drop` are removed first. Other arguments are as for `build`.
    """
    old = {group: dataset(idata, group) for group in group_names(idata)}
    known_dims: dict[str, Any] = {}
    for group in ("observed_data", "posterior"):
        known_dims |= read_dims(idata, group)
    inherited = read_coords(idata, "observed_data") | read_coords(idata, "posterior")
    merged = {group: data.copy() for group, data in old.items() if group not in drop}
    for group, added in groups.items():
        if not added:
            continue
        # Rebuilding the whole group settles clashes between old and new names in one place.
        kept = {} if group in drop else read(idata, group)
        group_dims = known_dims | read_dims(idata, group)
        group_dims |= {name: names for name, names in (dims or {}).items() if name in added}
        for name in added.keys() - (dims or {}).keys():
            if len(group_dims.get(name, ())) > np.ndim(added[name]) - 2 * (group in _DRAWN):
                del group_dims[name]
        notes = {name: read_attrs(idata, group, name) for name in kept if name not in added}
        new = _datasets(
            {group: kept | dict(added)},
            group_dims,
            coords or {},
            inherited | (read_coords(idata, group) if kept else {}),
            {group: notes | dict((variable_attrs or {}).get(group, {}))},
            "bounds" in old or "bounds" in groups,
        )[group]
        new.attrs = dict(old[group].attrs) if group in old else {}
        merged[group] = new
    result = _assemble(merged)
    result.attrs = dict(idata.attrs)
    return result


def group_names(idata: InferenceData) -> list[str]:
    """The names of a result's groups."""
    if hasattr(idata, "children"):
        return list(idata.children)
    if callable(getattr(type(idata), "groups", None)):
        return list(idata.groups())
    raise FiducialError(
        f"`idata` must be a result, such as `.sample` or `arviz.from_netcdf` returns, but is a "
        f"{type(idata).__name__}."
    )


def dataset(idata: InferenceData, group: str) -> Any:
    """One group as an `xarray.Dataset`, or None if it is absent."""
    if group not in group_names(idata):
        return None
    node = idata[group]
    return node.to_dataset() if hasattr(node, "children") else node


def read(idata: InferenceData, group: str) -> dict[str, np.ndarray]:
    """A group's arrays by name, not copied; empty if the group is absent."""
    arrays = {}
    for name, variable in _variables(idata, group).items():
        if variable.dims[:2] != ("chain", "draw") and {"chain", "draw"} <= set(variable.dims):
            variable = variable.transpose("chain", "draw", ...)
        values = variable.values
        arrays[name] = values.astype(str) if values.dtype.kind in "OT" else values
    return arrays


def read_attrs(
    idata: InferenceData, group: str = "posterior", name: str | None = None
) -> dict[str, Any]:
    """The attributes of a group, or of its variable `name`; empty if that is absent."""
    holder = dataset(idata, group) if name is None else _variables(idata, group).get(name)
    attrs = {} if holder is None else holder.attrs
    return {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in attrs.items()
        if key != _SITE
    }


def read_dims(idata: InferenceData, group: str = "posterior") -> dict[str, list[str]]:
    """Each variable's own dimensions, without chain, draw and end."""
    found = {}
    for name, variable in _variables(idata, group).items():
        own = [dim for dim in variable.dims if dim not in ("chain", "draw")]
        ends = group in _WITH_ENDS or (group == "laws" and own[-1:] in (["end"], ["end_dim"]))
        found[name] = own[:-1] if ends else own
    return found


def read_coords(idata: InferenceData, group: str = "posterior") -> dict[str, np.ndarray]:
    """The labels of a group's dimensions."""
    data = dataset(idata, group)
    return {} if data is None else {dim: data.variables[dim].values for dim in data.xindexes}


def stored_name(name: str) -> str:
    """A site's name inside a result. Trees and netCDF reserve "/", NumPyro's scope divider."""
    return name.replace("/", ".")


def _variables(idata: InferenceData, group: str) -> dict[str, Any]:
    data = dataset(idata, group)
    if data is None:
        return {}
    found = _format_version(data)
    if found > FORMAT_VERSION:
        raise FiducialError(
            f"This result has format version {found}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade numpyro-fiducial."
        )
    variables = data.variables
    return {variables[key].attrs.get(_SITE, key): variables[key] for key in data.data_vars}


def _format_version(data: Any) -> int:
    """The format version stamped on a group by this library, or else 0."""
    ours = data.attrs.get("inference_library") == "numpyro_fiducial"
    return int(data.attrs.get("format_version", 0)) if ours else 0


def _assemble(datasets: dict[str, Any]) -> InferenceData:
    if not _uses_trees():
        return arviz().InferenceData(**datasets)
    import xarray as xr

    tree = xr.DataTree()  # `from_dict` copies every node again, and takes twice as long
    tree.children = {group: xr.DataTree(data) for group, data in datasets.items()}
    return tree


def _datasets(
    groups: Groups,
    dims: Dims,
    coords: Mapping[str, Any],
    inherited: Mapping[str, Any],
    variable_attrs: Groups,
    set_valued: bool,
) -> dict[str, Any]:
    import xarray as xr

    datasets = {}
    for group, arrays in groups.items():
        if not arrays:
            continue
        layout = _Layout(group, arrays, coords, inherited)
        variables = {}
        for name, value in arrays.items():
            array = np.asarray(value)
            paired_laws = group == "laws" and set_valued and array.shape[-1:] == (2,)
            ends = group in _WITH_ENDS or paired_laws
            attrs = _savable(variable_attrs.get(group, {}).get(name, {}))
            if "/" in name:
                attrs[_SITE] = name
            names = layout.place(name, array.shape, dims.get(name, ()), ends)
            variables[stored_name(name)] = xr.Variable(names, array, attrs)
        datasets[group] = xr.Dataset(variables, layout.coordinates())
    return datasets


class _Layout:
    """The names, sizes and labels of one group's dimensions."""

    def __init__(
        self,
        group: str,
        arrays: Mapping[str, Any],
        coords: Mapping[str, Any],
        inherited: Mapping[str, Any],
    ) -> None:
        self.group, self.coords, self.inherited = group, coords, inherited
        self.sizes: dict[str, int] = {}
        self.labels: dict[str, np.ndarray] = {}
        self.taken = {stored_name(name) for name in arrays}
        if len(self.taken) < len(arrays):
            raise FiducialError(
                f'Two of the names {list(arrays)} differ only in "/" against ".", and a result '
                "stores both alike. Rename one."
            )
        if group in _DRAWN and (reserved := self.taken & {"chain", "draw"}):
            raise FiducialError(f"ArviZ reserves the name `{min(reserved)}`. Rename that site.")

    def place(
        self, name: str, shape: tuple[int, ...], wanted: Sequence[str | None], ends: bool
    ) -> list[str]:
        """The dimension names of one variable."""
        names = ["chain", "draw"] if self.group in _DRAWN else []
        own = shape[len(names) : len(shape) - ends]
        wanted = [wanted] if isinstance(wanted, str) else list(wanted)
        if len(wanted) > len(own):
            self._complain(f"`dims` names {wanted} for `{name}`, whose shape is {own}.")
            wanted = []
        self.sizes.update(zip(names, shape, strict=False))
        for axis, size in enumerate(own):
            default = f"{stored_name(name)}_dim_{axis}"
            asked = (wanted[axis] if axis < len(wanted) else None) or default
            dim = self._free(asked, names)
            if self.sizes.get(dim, size) != size:
                self._complain(
                    f"Dimension `{asked}` has size {size} in `{name}` but {self.sizes[dim]} in "
                    "another variable. Give them different names in `dims`."
                )
                dim = asked = default
            self._add(dim, asked, size)
            names.append(dim)
        if ends:
            dim = "end_dim" if "end" in self.taken else "end"
            self.sizes[dim], self.labels[dim] = 2, np.array(["low", "high"])
            names.append(dim)
        return names

    def _free(self, dim: str, used: list[str]) -> str:
        # xarray would silently turn a variable named like a dimension into its labels.
        dim = stored_name(dim)
        while dim in self.taken or dim in used or dim in ("chain", "draw", "end", "end_dim"):
            dim += "_bis" if dim in used else "_dim"
        return dim

    def _add(self, dim: str, asked: str, size: int) -> None:
        if dim in self.sizes:
            return
        self.sizes[dim] = size
        if asked in self.coords:
            labels = _labels(self.coords[asked])
            if len(labels) == size:
                self.labels[dim] = labels
                return
            self._complain(f"`coords` has {len(labels)} labels for `{asked}`, of size {size}.")
        if len(self.inherited.get(asked, ())) == size:
            self.labels[dim] = self.inherited[asked]

    def _complain(self, message: str) -> None:
        if self.group in _STRICT:
            raise FiducialError(message)

    def coordinates(self) -> Any:
        """Labels for every dimension; positions where none were given."""
        import xarray as xr

        for dim in ("chain", "draw"):  # a result may have been cut down, as by `.sel`
            labels = self.inherited.get(dim, ())
            if dim in self.sizes and len(labels) == self.sizes[dim]:
                self.labels[dim] = labels
        if not self.labels:
            return _positions(tuple(self.sizes.items()))
        return xr.Coordinates(
            {dim: self.labels.get(dim, np.arange(size)) for dim, size in self.sizes.items()}
        )


@functools.lru_cache(maxsize=32)
def _positions(sizes: tuple[tuple[str, int], ...]) -> Any:
    import pandas as pd
    import xarray as xr

    return xr.Coordinates({dim: pd.RangeIndex(size) for dim, size in sizes})


def _labels(values: Any) -> np.ndarray:
    """Labels as a vector that netCDF can hold: numbers, dates or text."""
    items = values if hasattr(values, "dtype") else np.fromiter(values, object)
    labels = np.array(items)
    if labels.dtype.kind in "OT":
        items = labels.tolist()
        numeric = all(isinstance(item, int | float | np.number | np.datetime64) for item in items)
        labels = np.array(items if numeric else [str(item) for item in items])
    return labels


def _savable(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes that netCDF can hold: None is dropped, a bool is 0 or 1, a dict is JSON."""
    kept: dict[str, Any] = {}
    for key, value in attrs.items():
        if isinstance(value, bool | np.bool_):
            kept[key] = int(value)
        elif isinstance(value, dict):
            kept[key] = json.dumps(value, default=lambda item: np.asarray(item).tolist())
        elif isinstance(value, str):
            kept[key] = str(value)
        elif hasattr(value, "shape"):
            kept[key] = np.asarray(value)[()]
        elif value is not None:
            kept[key] = value
    return kept
