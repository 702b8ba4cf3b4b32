"""A fitted curve with its bands, over the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from numpyro_fiducial import results
from numpyro_fiducial.decisions import interval
from numpyro_fiducial.decisions.intervals import tail_probability
from numpyro_fiducial.derived.population import Population
from numpyro_fiducial.derived.variables import quantile
from numpyro_fiducial.equation.core import LEFT, MISSING, RIGHT
from numpyro_fiducial.equation.dataset import bind
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import calls
from numpyro_fiducial.inputs import check_choice, clean
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.plots.canvas import Axes, add_headroom, axes, finish, percent, plain, verdict
from numpyro_fiducial.results import InferenceData

_BANDS = ("confidence", "prediction", "tolerance")
_LINES: dict[str, dict[str, Any]] = {
    "prediction": {"color": "C1", "linestyle": "--"},
    "tolerance": {"color": "C2", "linestyle": ":"},
}


@in_float64
def plot_fit(
    model: FiducialModel,
    idata: InferenceData,
    x: Any = None,
    level: float = 0.95,
    content: float = 0.9,
    *,
    by: Any = None,
    bands: Sequence[str] = _BANDS,
    span: tuple[float, float] | None = None,
    site: str | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """The data, the fitted median, and pointwise confidence, prediction and tolerance bands.

    Parameters
    ----------
    model, idata
        A regression and its fit.
    x
        The covariate. By default, the model's one argument that varies by row; it may be a design
        matrix with one varying column. Otherwise give each row's position, and the bands are drawn
        through the rows, as suits a polynomial.
    level, content
        The bands' level, and the share of the population within the tolerance band.
    by
        With an array `x`, each row's group. Every group gets a curve and a colour of its own.
    bands
        Which of ``"confidence"``, ``"prediction"`` and ``"tolerance"`` to draw.
    span
        The range of the covariate to draw over; by default that of the data.
    site
        The observed site, if there are several.
    """
    bands = [bands] if isinstance(bands, str) else bands
    for band in bands:
        check_choice("bands", band, _BANDS)
    tail, call = tail_probability(level, "both"), calls.restore(idata)
    site, y, status = observations(model, idata, site)
    xlabel, positions, grid, at = _covariate(model, idata, x, len(y), span)
    fitted = model.derive(idata, **{"fitted median": quantile(0.5, site, at)})
    median = np.median(results.read(fitted, "posterior")["fitted median"], axis=(0, 1))
    median = np.broadcast_to(median, grid.shape)
    curves = _curves(grid, median, by, at is None)
    limits: dict[str, tuple[Any, str]] = {}
    if "confidence" in bands:
        centre = interval(fitted, "fitted median", level)
        limits["confidence"] = centre, f"confidence ({verdict(centre.guarantee)})"
    if "prediction" in bands:
        population = Population(model.fn, call, idata, site, at)
        ends = [_predictive_quantile(population, p) for p in (tail, 1 - tail)]
        limits["prediction"] = ends, "prediction"
    if "tolerance" in bands:
        held = model.tolerance_interval(idata, content, level, at=at, site=site)
        text = f"tolerance, {percent(content)} content ({verdict(held.guarantee)})"
        limits["tolerance"] = held, text

    ax = axes(ax)
    for number, (name, rows) in enumerate(curves.items()):
        color, own = f"C{number}", slice(None) if by is None else rows
        _draw_data(ax, positions[own], y[own], status[own], "k" if by is None else color)
        ax.plot(grid[rows], median[rows], color=color, label=name)
        for band, (ends, text) in limits.items():
            low, high = (np.broadcast_to(end, grid.shape)[rows] for end in ends)
            label = f"{percent(level)} {text}" if number == len(curves) - 1 else None
            if band == "confidence":
                ax.fill_between(grid[rows], low, high, color=color, alpha=0.25, lw=0, label=label)
            else:
                style: Any = _LINES[band] | ({} if by is None else {"color": color})
                ax.plot(grid[rows], low, **style, label=label)
                ax.plot(grid[rows], high, **style)
    add_headroom(ax, 0.2)
    return finish(ax, xlabel, site)


def observations(
    model: FiducialModel, idata: InferenceData, site: str | None
) -> tuple[str, np.ndarray, np.ndarray]:
    """One site's name, its values, and whether each is exact, censored or missing."""
    call = calls.restore(idata)
    equation, data, _ = bind(model.fn, call.args, call.kwargs)
    if site is None and len(equation.site_names) == 1:
        (site,) = equation.site_names
    check_choice("site", site, equation.site_names)
    assert site is not None
    y = np.asarray(equation.unflatten(data.y)[site])
    if y.ndim != 1 or y.dtype.kind == "c":
        raise FiducialError(f"This plot needs a real vector of data; `{site}` has shape {y.shape}.")
    status = np.zeros(len(y), int) if data.status is None else data.status[equation.rows[site]]
    return site, y, np.asarray(status)


def _covariate(
    model: FiducialModel, idata: InferenceData, x: Any, size: int, span: Any
) -> tuple[str, np.ndarray, np.ndarray, dict[str, np.ndarray] | None]:
    """The axis label, the rows' positions, the positions to draw at, and the arguments there."""
    if x is not None and not isinstance(x, str):
        positions = np.asarray(clean("x", x))
        if positions.shape != (size,) or span is not None:
            raise FiducialError(
                f"An array `x` needs one value for each of {size} rows, and no `span`."
            )
        return str(getattr(x, "name", None) or "x"), positions, positions, None
    named = calls.restore(idata).named(model.fn)
    varying = [
        (name, column)
        for name, value in named.items()
        if name in results.read(idata, "constant_data") and not name.endswith("_censored")
        if np.shape(value)[:1] == (size,) and value.dtype != bool
        for column in np.flatnonzero(np.ptp(value.reshape(size, -1), axis=0))
    ]
    if len(varying) != 1 or x not in (None, varying[0][0]):
        raise FiducialError(
            f"`plot_fit` follows a single covariate, but {len(varying)} columns vary by row, in "
            f"{sorted({name for name, _ in varying})}. Pass each row's position as the array `x`, "
            "and any groups as `by`."
        )
    ((name, column),) = varying
    rows = named[name].reshape(size, -1) * 1.0
    low, high = (rows[:, column].min(), rows[:, column].max()) if span is None else span
    grid = np.linspace(low, high, 60)
    moved = np.tile(rows[0], (len(grid), 1))
    moved[:, column] = grid
    labels = [
        values
        for values in results.read_coords(idata).values()
        if values.dtype.kind in "UO" and len(values) == rows.shape[1]
    ]
    label = (
        name if named[name].ndim == 1 else labels[0][column] if labels else f"{name}[:, {column}]"
    )
    return label, rows[:, column], grid, {name: moved.reshape(-1, *named[name].shape[1:])}


def _curves(grid: np.ndarray, median: np.ndarray, by: Any, at_rows: bool) -> dict[str, np.ndarray]:
    """Each curve's points from left to right, by its label."""
    order = np.argsort(grid)
    curves = {"fitted median": order}
    if by is not None:
        if not at_rows or np.shape(by) != grid.shape:
            raise FiducialError("`by` needs an array `x`, and one label for each of its rows.")
        groups = np.asarray(by, str)
        curves = {plain(name): order[groups[order] == name] for name in dict.fromkeys(groups)}
    for rows in curves.values():
        jumps = np.abs(np.diff(median[rows])) > 1e-6 * np.ptp(median)
        if (jumps & (np.diff(grid[rows]) == 0)).any():
            raise FiducialError(
                "Rows with the same `x` have different fitted values, so they lie on no single "
                "curve. Pass each row's group as `by`."
            )
    return curves


def _draw_data(ax: Axes, x: np.ndarray, y: np.ndarray, status: np.ndarray, color: str) -> None:
    kinds = {
        "observed": (~np.isin(status, (LEFT, RIGHT, MISSING)), "o", color),
        "at least this (censored)": (status == RIGHT, "^", "none"),
        "at most this (censored)": (status == LEFT, "v", "none"),
    }
    size = np.clip(25 / len(y) ** 0.5, 1.5, 4.5)
    for label, (rows, marker, face) in kinds.items():
        if rows.any():
            shown = None if label in ax.get_legend_handles_labels()[1] else label
            ax.plot(x[rows], y[rows], marker, color=color, ms=size, mfc=face, label=shown, zorder=3)


def _predictive_quantile(population: Population, p: float) -> np.ndarray:
    """Where the CDF, averaged over the draws, reaches `p`: smoother than simulated values."""
    own = population.quantile(population.params, p)
    low, high = np.quantile(own, [p / 100, 1 - (1 - p) / 100], axis=0, method="nearest")
    for _ in range(30):
        middle = (low + high) / 2
        short = special.expit(population.log_odds(population.params, middle)).mean(axis=0) < p
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return high
