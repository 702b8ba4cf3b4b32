"""One sample on probability paper."""

from typing import Any

import numpy as np
from scipy import special

from numpyro_fiducial.decisions.intervals import tail_probability
from numpyro_fiducial.decisions.montecarlo import Sorted
from numpyro_fiducial.derived.population import Population
from numpyro_fiducial.equation.core import LEFT, MISSING, RIGHT
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import calls
from numpyro_fiducial.inputs import check_choice
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.plots.canvas import Axes, axes, finish, percent
from numpyro_fiducial.plots.fits import observations
from numpyro_fiducial.results import InferenceData

# Each paper's horizontal scale, and its map from a probability to a height.
_PAPERS = {
    "weibull": ("log", lambda p: np.log(-np.log1p(-p))),
    "lognormal": ("log", special.ndtri),
    "normal": ("linear", special.ndtri),
    "gumbel": ("linear", lambda p: -np.log(-np.log(p))),
}
_PERCENTS = np.array([0.01, 0.1, 0.5, 1, 2, 5, 10, 20, 50, 80, 90, 95, 99, 99.9, 99.99])


@in_float64
def plot_probability(
    model: FiducialModel,
    idata: InferenceData,
    paper: str | None = None,
    level: float = 0.95,
    *,
    site: str | None = None,
    ax: "Axes | None" = None,
) -> Axes:
    """One sample and its fitted law on probability paper, with a pointwise band for the quantiles.

    Points lie halfway up the steps of the Kaplan-Meier estimate, and censored values along an edge.

    Parameters
    ----------
    model, idata
        A model whose rows are alike, and its fit.
    paper
        ``"weibull"``, ``"lognormal"``, ``"normal"`` or ``"gumbel"``: the law that is a straight
        line. The first two need positive data. By default, the one that suits the fit best.
    level
        The band's level.
    site
        The observed site, if there are several.
    """
    tail = tail_probability(level, "both")
    site, y, status = observations(model, idata, site)
    y, status = y[status != MISSING], status[status != MISSING]
    possible = [name for name, (scale, _) in _PAPERS.items() if scale != "log" or y.min() > 0]
    if paper is not None:
        check_choice("paper", paper, possible)
    population = Population(model.fn, calls.restore(idata), idata, site, None)
    if population.shape:
        raise FiducialError(
            "Probability paper needs rows that all have one law. For a regression use `plot_fit` "
            "or `plot_noise`."
        )
    values, shares = _plotting_positions(y, status)
    reach = special.logit([min(shares.min() / 2, 0.01), max((1 + shares.max()) / 2, 0.99)])
    grid = special.expit(np.linspace(reach[0], reach[1], 50))
    curves = []
    for p in grid:
        order = Sorted(population.quantile(population.params, p)[None], site)
        curves.append([order.estimate(q)[0] for q in (tail, 0.5, 1 - tail)])
    low, median, high = np.transpose(curves)
    paper = paper or min(possible, key=lambda name: _bend(name, median, grid))
    scale, height = _PAPERS[paper]
    ax = axes(ax)
    ax.set_xscale(scale)
    ax.plot(values, height(shares), "ko", markersize=4, label="observed", zorder=3)
    for code, marker, label in ((RIGHT, ">", "right-censored"), (LEFT, "<", "left-censored")):
        if (bounds := y[status == code]).size:
            style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "mfc": "none"}
            label = f"{bounds.size} {label}"
            ax.plot(bounds, np.full(bounds.size, 0.02), f"k{marker}", label=label, **style)
    ax.plot(median, height(grid), color="C0", label="fitted law")
    # The band's far corners may span many decades, and would squeeze the data.
    ax.margins(x=0.15)
    limits = ax.get_xlim()
    label = f"{percent(level)} limits for each quantile"
    ax.fill_betweenx(height(grid), low, high, color="C0", alpha=0.25, linewidth=0, label=label)
    ticks = _PERCENTS[(grid[0] <= _PERCENTS / 99.99) & (grid[-1] >= _PERCENTS / 100.0001)]
    ticks = ticks[np.r_[True, np.diff(height(ticks / 100)) > 0.035 * np.ptp(height(grid))]]
    ax.set_yticks(height(ticks / 100), [f"{tick:g}%" for tick in ticks])
    ax.set(xlim=limits, ylim=height(grid[[0, -1]]))
    if scale == "log":
        _label_log_axis(ax)
    ax.grid(which="major", color="0.92")
    ax.set_axisbelow(True)
    return finish(ax, site, "share below", f"{paper.capitalize()} paper", loc="upper left")


def _bend(paper: str, values: np.ndarray, shares: np.ndarray) -> float:
    """How far a curve is from straight on this paper."""
    scale, height = _PAPERS[paper]
    if scale == "log" and values.min() <= 0:
        return np.inf
    return -np.corrcoef(np.log(values) if scale == "log" else values, height(shares))[0, 1]


def _label_log_axis(ax: Axes) -> None:
    """Plain numbers, about as many of them whether the axis spans a tenth of a decade or ten."""
    from matplotlib import ticker

    low, high = ax.get_xlim()
    steps = (1, 2, 5) if high / low < 500 else (1,)
    locator = ticker.MaxNLocator(6) if high / low < 8 else ticker.LogLocator(subs=steps)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())


def _plotting_positions(y: np.ndarray, status: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The uncensored values and their shares. Tied values are stacked."""
    if (status == LEFT).any():
        if (status == RIGHT).any():
            raise FiducialError("Probability paper takes censoring on one side. Use `plot_noise`.")
        values, shares = _plotting_positions(-y, np.where(status == LEFT, RIGHT, status))
        return -values, 1 - shares
    order = np.lexsort((status == RIGHT, y))
    seen = status[order] != RIGHT
    survival = np.cumprod(1 - seen / np.arange(len(y), 0, -1))
    return y[order][seen], (1 - (survival + np.r_[1, survival[:-1]]) / 2)[seen]
