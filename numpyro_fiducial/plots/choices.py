"""Pictures that weigh actions and methods against each other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numpyro_fiducial.decisions import decide, interval
from numpyro_fiducial.decisions.tails import thinned
from numpyro_fiducial.decisions.variables import Draws, Var
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_choice
from numpyro_fiducial.plots.canvas import GREY, Axes, axes, finish, number, plain
from numpyro_fiducial.results import InferenceData

_MARKERS = "osD^vP"


def plot_risk(
    idata: InferenceData,
    var: Var,
    loss: Any = "squared",
    actions: Any = None,
    *,
    ax: "Axes | None" = None,
) -> Axes:
    """Fiducial risk against a scalar action, with the best one marked.

    The arguments are those of `decide`. A dict of `actions`, or a list that is not of numbers,
    gives bars. Where every risk is infinite, the excess over the best is shown.
    """
    best = decide(idata, var, loss, actions)
    if np.ndim(best.action) and actions is None:
        raise FiducialError("`plot_risk` needs a scalar action, or a list of `actions`.")
    listed = best
    if actions is None:
        listed = decide(idata, var, loss, np.r_[_around(best, idata, var), best.action])
    assert listed.risks is not None and listed.margins is not None
    infinite = not np.isfinite(listed.risk)
    risks = {key: gap for key, (gap, _) in listed.margins.items()} if infinite else listed.risks
    ylabel = "excess over the least risk, which is infinite" if infinite else "fiducial risk"
    title, ax = f"Risk under {best.loss} loss", axes(ax)
    if isinstance(actions, Mapping) or not all(isinstance(key, int | float) for key in risks):
        heights = np.nan_to_num(list(risks.values()), posinf=0, neginf=0)
        colors = ["C1" if key == best.action else "C0" for key in risks]
        bars = ax.bar(range(len(risks)), heights, 0.6, color=colors)
        texts = [f"{risk:.3g}" + " (best)" * (key == best.action) for key, risk in risks.items()]
        ax.bar_label(bars, texts)
        ax.margins(y=0.1)
        ax.set_xticks(range(len(risks)), [plain(key) for key in risks])
    else:
        ax.plot(sorted(risks), [risks[key] for key in sorted(risks)], color="C0")
        label = f"best action: {number(best.action, best.action_mcse or 0.0, np.ptp(list(risks)))}"
        ax.plot(best.action, risks[best.action], "o", color="C1", label=label)
    return finish(ax, "action", ylabel, title)


def _around(best: Any, idata: InferenceData, var: Var) -> np.ndarray:
    """Actions over the variable's interval, or about the best one if that is in other units."""
    if isinstance(var, str):
        low, high = interval(idata, var)
        if np.ndim(low) == 0 and -np.inf < low < best.action < high < np.inf:
            return np.linspace(low, high, 80)
    reach = 1.5 * best.action_mcse * np.sqrt(np.prod(Draws(idata).size))
    if not reach > 0:
        raise FiducialError("It is unclear which actions to show. Pass a grid as `actions`.")
    return best.action + np.linspace(-reach, reach, 80)


def plot_losses(source: Any, x: Any = None, y: Any = None, *, ax: "Axes | None" = None) -> Axes:
    """The joint law of two losses: below the diagonal, `y` does better than `x`.

    Parameters
    ----------
    source
        What `decide` returns for listed actions, or what `frequentist_risk` returns.
    x, y
        Two of its actions or rules; by default the first two.
    """
    if hasattr(source, "data_vars") and "loss" in source and source["loss"].ndim == 2:
        table = source["loss"].transpose(..., "dataset")
        losses = dict(zip(table[table.dims[0]].values.tolist(), table.values, strict=True))
    elif not isinstance(losses := getattr(source, "losses", None), dict):  # type: ignore[assignment]
        raise FiducialError(
            "`plot_losses` takes the result of `decide` with `actions`, or that of "
            "`frequentist_risk` at one truth; select one with `.isel(truth=0)`."
        )
    spare = (key for key in losses if key not in (x, y))
    x, y = (next(spare, None) if key is None else key for key in (x, y))
    if x not in losses or y not in losses:
        raise FiducialError(f"`x` and `y` must be two of {list(losses)}.")
    pairs = np.array([np.ravel(losses[x]), np.ravel(losses[y])])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    points, counts = np.unique(pairs, axis=1, return_counts=True)
    ax = axes(ax)
    if len(counts) <= 20:  # a few outcomes, each drawn as large as it is likely
        low, high = pairs.min(), pairs.max()
        ax.scatter(points[0], points[1], s=15 + 600 * counts / counts.sum(), color="C0", alpha=0.6)
        for point, share in zip(points.T, counts / counts.sum(), strict=True):
            ax.annotate(f"{share:.1%}", point, (0, 16), textcoords="offset points", ha="center")
    else:
        low, high = np.quantile(pairs, [0.005, 0.995])
        ax.scatter(thinned(pairs[0], 2000), thinned(pairs[1], 2000), s=5, alpha=0.35, linewidths=0)
    margin = 0.08 * (high - low) or 1.0
    span = (low - margin, high + margin)
    ax.plot(span, span, "--", color=GREY, linewidth=1, label="equal losses")
    label = f"mean losses: {pairs[0].mean():.3g} and {pairs[1].mean():.3g}"
    ax.plot(*pairs.mean(axis=1), "X", color="C1", markersize=8, label=label)
    ax.set(xlim=span, ylim=span, aspect="equal")
    title = f"{y} loses less than {x} in {np.mean(pairs[1] < pairs[0]):.0%} of cases"
    return finish(ax, f"loss of {x}", f"loss of {y}", title)


def plot_coverage(
    study: Any, quantity: str | None = None, side: str = "both", *, ax: "Axes | None" = None
) -> Axes:
    """Coverage against the nominal level for each method, with bands of two standard errors.

    Parameters
    ----------
    study
        What `coverage` returns, at one truth.
    quantity
        One of its quantities; by default the first.
    side
        ``"both"``, ``"lower"`` or ``"upper"``.
    """
    from matplotlib.ticker import PercentFormatter

    if "coverage" not in getattr(study, "data_vars", ()) or study.sizes.get("truth", 1) > 1:
        raise FiducialError(
            "`plot_coverage` takes the result of `coverage` at one truth; select one with "
            "`.isel(truth=0)`."
        )
    quantities = study["quantity"].values.ravel().tolist()
    quantity = quantities[0] if quantity is None else quantity
    check_choice("quantity", quantity, quantities)
    check_choice("side", side, ("both", "lower", "upper"))
    chosen = {"quantity": quantity, "side": side}
    table = study[["coverage", "mcse", "failed"]].sortby("level")
    table = table.sel({dim: label for dim, label in chosen.items() if dim in table.dims})
    levels, ax = table["level"].values, axes(ax)
    margin = max(0.04 * np.ptp(levels), 0.005)
    span = [levels[0] - margin, min(levels[-1] + margin, 1.0)]
    ax.plot(span, span, "--", color=GREY, linewidth=1, label="nominal", zorder=3)
    for index, method in enumerate(table["method"].values.tolist()):
        row = table.sel({"method": method})  # as a keyword, `method` is an option of `sel`
        share, error = row["coverage"].values.ravel(), 2 * row["mcse"].values.ravel()
        failed = int(row["failed"].sum())
        label = plain(method) + f" ({failed} fits failed)" * (failed > 0)
        color = f"C{index}"
        ax.plot(levels, share, marker=_MARKERS[index % 6], markersize=4, color=color, label=label)
        ends = share - error, np.minimum(share + error, 1)
        if len(levels) > 1:
            ax.fill_between(levels, *ends, color=color, alpha=0.18, linewidth=0)
        else:
            ax.vlines(levels, *ends, color=color)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    what = "Intervals" if side == "both" else f"{side.capitalize()} limits"
    title = f"{what} for {quantity}"
    return finish(ax, "nominal level", "coverage (± 2 standard errors)", title, loc="upper left")
