"""What all the figures share."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from numpyro_fiducial.decisions.display import digits

if TYPE_CHECKING:
    import matplotlib.axes

Axes: TypeAlias = "matplotlib.axes.Axes"

GREY = "0.45"
LINE_STYLES = ("-", "--", "-.", ":")


def axes(ax: "Axes | None") -> Axes:
    """`ax`, or the axes of a new figure. Matplotlib is imported only now."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: Any) -> str:
    """A user's name, kept from being read as mathematics or as a hidden legend entry."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def number(value: float, mcse: float, width: float) -> str:
    """`value` with no more digits than the draws support, or than an axis this wide shows."""
    return digits(value, max(mcse, width / 500))


def percent(share: float) -> str:
    return f"{100 * share:.12g}%"


def verdict(guarantees: Any) -> str:
    """The guarantees that hold, for a legend."""
    return ", ".join(np.unique(guarantees))


def add_headroom(ax: Axes, share: float) -> None:
    """Make room at the top for a legend."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + share * (high - low))


def finish(ax: Axes, xlabel: Any, ylabel: Any, title: Any = "", **legend: Any) -> Axes:
    """Label the axes, and add a legend if anything has a label."""
    ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))
    if title:
        ax.set_title(plain(title))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            **{"fontsize": "small", "edgecolor": "none", "framealpha": 0.6, "loc": "best"} | legend
        )
    return ax
