"""Pictures of a fiducial law: densities, confidence curves and joint sets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_fiducial.decisions import decide
from numpyro_fiducial.decisions.intervals import (
    Quantiles,
    describe_level,
    one_sided_pvalues,
    tail_probability,
)
from numpyro_fiducial.decisions.tails import thinned
from numpyro_fiducial.decisions.variables import Draws, Element, Var
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_probability
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.plots.canvas import (
    GREY,
    LINE_STYLES,
    Axes,
    add_headroom,
    axes,
    finish,
    number,
    percent,
    plain,
)
from numpyro_fiducial.results import InferenceData

_BINS = 600
_ATOM = 0.02  # the least share of draws at an end that is drawn as a point mass


def plot_density(
    idata: InferenceData,
    var: Var,
    level: float = 0.95,
    side: str = "both",
    loss: Any = "absolute",
    *,
    group: str = "posterior",
    ax: "Axes | None" = None,
) -> Axes:
    """A scalar's fiducial density, with its interval and its best action.

    The arguments are those of `interval` and `decide`. ``loss=None`` marks no action.
    """
    element = _scalar(idata, var, group)
    limits = Quantiles(element).limits(tail_probability(level, side), side)
    (low, _), (high, _) = limits
    best = None if loss is None else decide(idata, var, loss, group=group)
    edges = _view([element], [low, high, *([best.action] if best else [])])
    ax = axes(ax)
    x, height = _draw_density(ax, element, edges, color="C0")
    label = f"{describe_level(level, side)} ({element.guarantee}): {_limits_text(limits, x)}"
    inside = (low <= x) & (x <= high)
    ax.fill_between(x, height, where=inside, color="C0", alpha=0.25, linewidth=0, label=label)
    if best is not None:
        label = f"best action, {best.loss} loss: {number(best.action, best.action_mcse, np.ptp(x))}"
        ax.vlines(best.action, 0, np.interp(best.action, x, height), "C1", label=plain(label))
    ax.set_ylim(0, 1.3 * height.max())
    return finish(ax, element.label, "density", loc="upper right")


def plot_compare(
    results: Mapping[str, InferenceData],
    var: Var,
    level: float = 0.95,
    *,
    ax: "Axes | None" = None,
) -> Axes:
    """A scalar's density in several results, such as fiducial and Bayes, with intervals below."""
    if not isinstance(results, Mapping) or not results or hasattr(results, "to_netcdf"):
        raise FiducialError("`plot_compare` takes a dict of results, by label.")
    elements = [_scalar(idata, var) for idata in results.values()]
    tail = tail_probability(level, "both")
    limits = np.array([Quantiles(element).limits(tail, "both") for element in elements])[..., 0]
    edges, ax, top = _view(elements, limits.ravel()), axes(ax), 0.0
    for index, (label, element) in enumerate(zip(results, elements, strict=True)):
        style = {"color": f"C{index}", "linestyle": LINE_STYLES[index % 4], "label": plain(label)}
        top = max(top, _draw_density(ax, element, edges, **style)[1].max())
    for index, (ends, element) in enumerate(zip(limits, elements, strict=True)):
        y = -0.05 * top * (index + 1)
        ax.plot(np.clip(ends, edges[0], edges[-1]), [y, y], "|-", color=f"C{index}")
        ax.plot(Quantiles(element).median()[0], y, "o", color=f"C{index}", markersize=4)
    ax.axhline(0, color=GREY, linewidth=0.5)
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= 1.05 * top])
    return finish(
        ax, f"{elements[0].label} (bars: medians and {percent(level)} intervals)", "density"
    )


def plot_confidence_curve(
    idata: InferenceData,
    var: Var,
    levels: Sequence[float] = (0.5, 0.95),
    *,
    group: str = "posterior",
    ax: "Axes | None" = None,
) -> Axes:
    """For each value of a scalar, the level of the equal-tailed interval that just reaches it.

    That is one minus the two-sided p-value. The intervals at `levels` are marked.
    """
    element = _scalar(idata, var, group)
    quantiles = Quantiles(element)
    marks = {
        level: np.array(quantiles.limits(tail_probability(level, "both"), "both"))
        for level in np.ravel(levels).tolist()
    }
    x = _view([element], [end for limits in marks.values() for end in limits[:, 0]])
    x = np.unique(np.r_[x, np.clip(quantiles.median()[0], x[0], x[-1])])
    ax = axes(ax)
    ax.plot(x, np.maximum(0, 1 - 2 * np.minimum(*one_sided_pvalues(element, x))), color="C0")
    for index, (level, limits) in enumerate(marks.items()):
        span, label = np.clip(limits[:, 0], x[0], x[-1]), _limits_text(limits, x)
        ax.plot(span, [level] * 2, "|-", color=f"C{index + 1}", label=f"{percent(level)}: {label}")
    ax.set_ylim(0, 1.02)
    return finish(ax, element.label, f"confidence level ({element.guarantee})", loc="lower right")


def plot_region(
    model: FiducialModel,
    idata: InferenceData,
    x: str | None = None,
    y: str | None = None,
    levels: Sequence[float] = (0.5, 0.95),
    *,
    ax: "Axes | None" = None,
) -> Axes:
    """The joint confidence sets of `model.region`, over the draws.

    `x` and `y` name two unknowns, or elements such as ``"beta[1]"``; by default the first two.
    With further unknowns the picture is a slice through the sets at their medians.
    """
    ordered = sorted({check_probability("levels", level) for level in np.ravel(levels)})
    regions = [model.region(idata, level) for level in ordered]
    draws = Draws(idata)
    unknowns = {name: draws.variable(name) for name in regions[0]._shapes}
    places = {
        label: (name, index)
        for name, variable in unknowns.items()
        for label, index in zip(variable.labels(), np.ndindex(variable.shape), strict=True)
    }
    spare = (label for label in places if label not in (x, y))
    labels = [x or next(spare, ""), y or next(spare, "")]
    if labels[0] == labels[1] or not set(labels) <= places.keys():
        raise FiducialError(f"`x` and `y` must name two of the unknowns {list(places)}.")
    for variable in unknowns.values():
        variable.require_identified()
        variable.require_real()
    flat = draws.flat({name: variable.draws for name, variable in unknowns.items()})
    points = [flat[name][:, *index] for name, index in map(places.__getitem__, labels)]
    inside = regions[-1].contains(flat)
    spans = [(values[inside].min(), values[inside].max()) for values in points]
    grids = np.meshgrid(
        *(np.linspace(a - 0.15 * (b - a), b + 0.15 * (b - a), 400) for a, b in spans)
    )
    params = {name: np.median(values, axis=0) for name, values in flat.items()}
    for name in {places[label][0] for label in labels}:
        params[name] = np.tile(params[name], (*grids[0].shape, *[1] * params[name].ndim))
    for label, grid in zip(labels, grids, strict=True):
        name, index = places[label]
        params[name][..., *index] = grid
    ax = axes(ax)
    dots = [thinned(values, 1500) for values in points]
    ax.scatter(dots[0], dots[1], s=3, color=GREY, alpha=0.4, linewidths=0, label="draws")
    for region, alpha in zip(regions, np.linspace(0.45, 0.2, len(regions)), strict=True):
        held = region.contains(params) * 1.0
        if held.any():
            ax.contourf(*grids, held, levels=[0.5, 1.5], colors="C0", alpha=alpha)
        label = f"{percent(region.level)} joint set ({region.guarantee})"
        ax.fill([], [], color="C0", alpha=alpha, linewidth=0, label=label)
    ax.set(xlim=grids[0][0, [0, -1]], ylim=grids[1][[0, -1], 0])
    add_headroom(ax, 0.2)
    title = "Slice at the medians of the other unknowns" if len(places) > 2 else ""
    return finish(ax, labels[0], labels[1], title)


def _scalar(idata: InferenceData, var: Var, group: str = "posterior") -> Element:
    """The one real, identified number that `var` stands for."""
    variable = Draws(idata, group).variable(var)
    variable.require_identified()
    variable.require_real()
    if np.prod(variable.shape) != 1:
        raise FiducialError(
            f"`{variable.name}` has shape {variable.shape}, and this plot takes a scalar. Pick an "
            f'element, as in `lambda v: v["{variable.name}"][0]`.'
        )
    return next(variable.elements())


def _limits_text(limits: Any, x: np.ndarray) -> str:
    return " to ".join(number(end, mcse, np.ptp(x)) for end, mcse in limits if np.isfinite(end))


def _view(elements: Sequence[Element], marks: Any) -> np.ndarray:
    """Bin edges over the bulk of the draws and the finite marks, but not far into a heavy tail."""
    ends = [mark for mark in marks if np.isfinite(mark)]
    for element in elements:
        finite = element.draws[np.isfinite(element.draws)] * 1.0
        if not finite.size:
            raise FiducialError(f"Every draw of `{element.label}` is infinite.")
        # A large atom at a boundary would leave no room for the rest of the law.
        finite = np.unique(finite) if element.draws.dtype.kind == "f" else finite
        far_low, low, high, far_high = np.quantile(finite, [0.001, 0.05, 0.95, 0.999])
        ends += [max(far_low, low - 0.6 * (high - low)), min(far_high, high + 0.6 * (high - low))]
    if min(ends) == max(ends):
        raise FiducialError(f"`{elements[0].label}` is constant, at {ends[0]:g}.")
    margin = 0.04 * (max(ends) - min(ends))
    return np.linspace(min(ends) - margin, max(ends) + margin, _BINS + 1)


def _draw_density(
    ax: Axes, element: Element, edges: np.ndarray, **style: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the density, and any point mass at an end as a stem. Returns the curve."""
    from scipy import ndimage

    x, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    draws = element.draws.ravel() * 1.0
    if element.draws.dtype.kind != "f":  # whole numbers: a step of unit width at each
        ordered, nearest = np.sort(draws), np.round(x)
        height = np.searchsorted(ordered, nearest, "right") - np.searchsorted(ordered, nearest)
        ax.plot(x, height / draws.size, **style)
        return x, height / draws.size
    atoms = {end: np.mean(draws == end) for end in (draws.min(), draws.max())}
    atoms = {end: share for end, share in atoms.items() if share >= _ATOM}
    rest = draws[~np.isin(draws, list(atoms))]
    height = np.zeros(_BINS)
    if element.laws is not None:
        for law in element.laws:
            height += np.diff(law.cdf(edges)) / width / 2 * (law.family != "point")
    elif rest.size:
        # Reflecting at the last draws keeps the density from spilling over a boundary.
        counts = np.histogram(rest, edges)[0] / (draws.size * width)
        rest.sort()
        first, last = np.searchsorted(edges[1:-1], [draws.min(), draws.max()], "right")
        span = slice(first, last + 1)
        # The narrowest stretch with a fifth of the draws is about half a standard deviation of
        # the sharpest mode.
        fifth = max(1, rest.size // 5)
        peak = 2 * np.min(rest[fifth:] - rest[:-fifth], initial=np.ptp(edges))
        bandwidth = max(1.1 * peak * rest.size**-0.2 / width, 1.0)
        height[span] = ndimage.gaussian_filter1d(counts[span], bandwidth)
    ax.plot(x, height, **style)
    for end, share in atoms.items():
        label = f"{share:.0%} of the draws at {end:g}"
        shown = np.clip(end, edges[0], edges[-1])
        ax.plot(
            [shown] * 2,
            [0, height.max() or 1],
            ":o",
            color=style["color"],
            markevery=[1],
            label=label,
        )
    return x, height
