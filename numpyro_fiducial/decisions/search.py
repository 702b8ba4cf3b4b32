"""The action of least mean loss, found numerically. Kinks and jumps are allowed."""

import itertools
from collections.abc import Callable

import numpy as np

from numpyro_fiducial.decisions.montecarlo import mcse_of_mean
from numpyro_fiducial.decisions.tails import mean_is_estimable
from numpyro_fiducial.errors import FiducialError

Losses = Callable[[np.ndarray], np.ndarray]  # from a flat action to a loss per (chain, draw)

_DOUBLINGS = 120


def minimize_risk(losses: Losses, starts: np.ndarray, label: str) -> tuple[np.ndarray, np.ndarray]:
    """The best action and its Monte Carlo error, from candidates of shape (candidate, action)."""
    from scipy import optimize

    def risk(action: np.ndarray) -> float:
        values = losses(action)
        missing = np.count_nonzero(np.isnan(values))
        if 0 < missing < values.size:
            raise nan_loss(label, values, action.squeeze())
        return np.inf if missing else float(values.mean())  # all NaN: not a possible action

    with np.errstate(all="ignore"):
        risks = [risk(start) for start in starts]
        action = starts[np.argmin(risks)].copy()
        if not np.isfinite(min(risks)):
            values = losses(starts[len(starts) // 2])
            if np.isnan(values).any():
                raise nan_loss(label, values, starts[len(starts) // 2].squeeze())
            raise no_action(label, "the mean loss is infinite at every action tried")
        for axis in range(action.size):
            action[axis] = _line_search(risk, action, axis, np.unique(starts[:, axis]), label)
        steps = np.array([_step(losses, action, axis, starts) for axis in range(action.size)])
        if action.size > 1:
            # Standard units, with differences wide enough to see through the draws' kinks.
            origin, base = action, risk(action)
            unit = np.mean([risk(origin + step) for step in np.diag(steps)]) - base
            unit = unit if 0 < unit < np.inf else abs(base) or 1.0

            def scaled(x: np.ndarray) -> float:
                return (risk(origin + x * steps) - base) / unit

            rough = optimize.minimize(scaled, 0 * origin, method="BFGS", options={"eps": 1e-4})
            start = rough.x if rough.fun <= 0 else 0 * origin
            fine = optimize.minimize(scaled, start, method="Powell", options={"ftol": 1e-9})
            if not fine.success or not np.abs(fine.x).max() < 1e12:
                raise no_action(label, "the search for the least mean loss did not settle")
            action = origin + fine.x * steps
        return action, _error(losses, action, steps, label)


def nan_loss(label: str, values: np.ndarray, action: object) -> FiducialError:
    """The error for a loss that is not a number."""
    return FiducialError(
        f"The loss returned NaN for {np.isnan(values).sum()} of {values.size} draws of `{label}` "
        f"at the action {action}. Define it for every value that the variable can take."
    )


def no_action(label: str, cause: str) -> FiducialError:
    """The error for a loss that has no optimum."""
    return FiducialError(
        f"`{label}` has no best action under this loss: {cause}. Use a bounded loss, "
        '`loss="absolute"`, or a list of `actions`.'
    )


def _line_search(
    risk: Callable[[np.ndarray], float], action: np.ndarray, axis: int, grid: np.ndarray, label: str
) -> float:
    """Minimize along one axis: widen the grid until it holds the optimum, then close in."""
    from scipy import optimize

    known: dict[float, float] = {}

    def along(x: float) -> float:
        if x not in known:
            known[x] = risk(np.where(np.arange(action.size) == axis, x, action))
        return known[x]

    def bracket() -> tuple[float, float, float]:
        points = sorted(known)
        least = min(known.values())
        best = [index for index, x in enumerate(points) if known[x] == least]
        middle = best[len(best) // 2]  # of a flat stretch
        return (
            points[max(best[0] - 1, 0)],
            points[middle],
            points[min(best[-1] + 1, len(points) - 1)],
        )

    for x in grid:
        along(x)
    reach = np.ptp(grid) or abs(grid[0]) or 1.0
    for _ in range(_DOUBLINGS):
        low, best, high = bracket()
        if low < best < high:
            break
        along(best - reach if best == low else best + reach)
        reach *= 2
    if not low < best < high or known[best] == -np.inf:
        raise no_action(label, "the mean loss keeps falling as the action grows without bound")
    if max(known.values()) == known[best]:
        if action.size > 1:
            return float(action[axis])
        raise no_action(label, "the mean loss is the same for every action tried")
    for _ in range(3):  # a jagged risk misleads Brent's method until the bracket is narrow
        for x in np.linspace(low, high, 9)[1:-1]:
            along(x)
        low, best, high = bracket()
    optimize.minimize_scalar(
        lambda t: along(low + t * (high - low)), bounds=(0, 1), options={"xatol": 1e-6}
    )
    return bracket()[1]


def _step(losses: Losses, action: np.ndarray, axis: int, starts: np.ndarray) -> float:
    """A move along `axis` that is small beside the spread of the draws' own best actions."""
    first = np.subtract(*np.quantile(starts[:, axis], [0.75, 0.25])) / 8 or abs(action[axis]) or 1.0
    step, here = first, losses(action)
    for _ in range(40):
        move = step * (np.arange(action.size) == axis)
        up, down = losses(action + move), losses(action - move)
        # For a squared error this is the step over twice the mean absolute error.
        ratio = (up + down - 2 * here).mean() / np.abs(up - down).mean()
        if 0.03 < ratio < 0.25:
            return float(step)
        step *= 2.0 if ratio <= 0.03 else 0.5
    return float(first)


def _error(losses: Losses, action: np.ndarray, steps: np.ndarray, label: str) -> np.ndarray:
    """The sandwich error of the optimum; NaN if it lies where the loss stops being defined."""
    moves = np.diag(steps)
    scores = np.stack([(losses(action + move) - losses(action - move)) / 2 for move in moves], -1)
    if not np.isfinite(scores).all():
        return np.full(action.size, np.nan)
    if not all(mean_is_estimable(score) for score in np.moveaxis(scores, -1, 0)):
        raise no_action(label, "its tails are so heavy that a few draws decide the mean loss")
    curvature = np.empty((action.size, action.size))
    for i, j in itertools.combinations_with_replacement(range(action.size), 2):
        curvature[i, j] = curvature[j, i] = sum(
            a * b * losses(action + (a * moves[i] + b * moves[j]) / 2).mean()
            for a, b in itertools.product((1, -1), repeat=2)
        )
    if not np.isfinite(curvature).all() or np.linalg.eigvalsh(curvature)[0] <= 0:
        return np.full(action.size, np.nan)
    influence = scores @ np.linalg.inv(curvature)
    return np.array([mcse_of_mean(values) for values in np.moveaxis(influence, -1, 0)]) * steps
