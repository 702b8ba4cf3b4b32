"""What every sampler returns."""

from typing import Any, NamedTuple


class Draws(NamedTuple):
    """A sampler's output. Arrays have one leading axis, with chain after chain along it.

    Attributes
    ----------
    params
        The unknowns, by name.
    noise
        The standard noise that the data and `params` do not determine: all that reaches the
        data on the routes "solve" and "sets", and the carried noise on the route "nuts".
    status
        A scalar `Status`.
    stats
        Values per draw for `sample_stats`: "lp", "on_boundary", "diverging".
    unsolved_share
        The share of noise draws that had no solution and were replaced.
    ends
        On the route "sets": the unknowns at the low ends of the sets, and at the high ends.
    several_peaks
        Whether separate peaks were found, between which a local sampler would not move.
    unclipped
        The solutions before those beyond a constraint were put on its boundary.
    """

    params: dict[str, Any]
    noise: dict[str, Any]
    status: Any
    stats: dict[str, Any]
    unsolved_share: Any = 0.0
    ends: tuple[dict[str, Any], dict[str, Any]] | None = None
    several_peaks: Any = False
    unclipped: dict[str, Any] | None = None
