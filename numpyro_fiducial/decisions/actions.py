"""The action of least fiducial risk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from numpyro_fiducial import losses as named_losses
from numpyro_fiducial.decisions.closed_forms import Choice, best_in_closed_form, risk_is_finite
from numpyro_fiducial.decisions.display import Printable, digits
from numpyro_fiducial.decisions.montecarlo import mcse_of_mean, mean_and_mcse
from numpyro_fiducial.decisions.objective import Objective
from numpyro_fiducial.decisions.search import minimize_risk, nan_loss, no_action
from numpyro_fiducial.decisions.tails import has_moment, mean_is_estimable
from numpyro_fiducial.decisions.variables import Draws, Var
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import clean
from numpyro_fiducial.results import InferenceData


@dataclass(frozen=True, repr=False, eq=False)
class Decision(Printable):
    """The best action.

    Attributes
    ----------
    action
        A float, an array, or the key of the best of the listed actions.
    risk
        Its mean loss, which may be infinite. A loss that is applied to each element of a vector
        has a risk for each.
    mcse
        The Monte Carlo error of `risk`; NaN if that is infinite.
    action_mcse
        The Monte Carlo error of a numerical action.
    risks, losses
        For listed actions, by key: each risk, and each action's loss at every (chain, draw).
        The draws are the same for all, so `losses` is their joint law.
    margins
        For listed actions, by key: the excess risk over the best, and its Monte Carlo error.
    """

    action: Any
    risk: Any
    mcse: Any
    action_mcse: Any = None
    risks: dict[Any, float] | None = None
    losses: dict[Any, np.ndarray] | None = None
    margins: dict[Any, tuple[float, float]] | None = None
    labels: Sequence[str] = field(default=(), kw_only=True)
    loss: str = field(default="", kw_only=True)

    def _table(self) -> tuple[str, list[list[str]], Sequence[str]]:
        if self.risks and self.losses and self.margins:
            rows = [["action", "risk", "mcse", "above the best", "mcse"]]
            for key, risk in self.risks.items():
                error = mcse_of_mean(self.losses[key]) if np.isfinite(risk) else np.nan
                rows.append([str(key), *_cells(risk, error), *_cells(*self.margins[key])])
            close = [k for k, (gap, error) in self.margins.items() if gap < 3 * error]
            note = f"The draws barely separate it from {close}: draw more." if close else ""
            return f"Best action under {self.loss} loss: {self.action}", rows, [note]
        columns = np.broadcast_arrays(self.action, self.action_mcse, self.risk, self.mcse)
        rows = [["", "action", "mcse", "risk", "mcse"]]
        for label, action, action_mcse, risk, mcse in zip(
            self.labels, *(column.ravel().tolist() for column in columns), strict=True
        ):
            rows.append([label, *_cells(action, action_mcse), *_cells(risk, mcse)])
        joint = np.ndim(self.action) > np.ndim(self.risk)
        note = "The risk is that of the whole action." if joint else ""
        return f"Best action under {self.loss} loss", rows, [note]


def _cells(value: float, mcse: float) -> list[str]:
    return [digits(value, mcse), f"{mcse:.2g}"]


def decide(
    idata: InferenceData,
    var: Var | list[str] | tuple[str, ...],
    loss: str | Callable[..., Any] = "squared",
    actions: Mapping[Any, Any] | Sequence[Any] | None = None,
    *,
    start: Any = None,
    group: str = "posterior",
) -> Decision:
    """The action whose mean loss over the draws is least.

    Parameters
    ----------
    idata
        A fiducial or Bayesian result.
    var
        What the loss receives as `value`: a variable's name, a list of names, or a function of
        the dict of one draw's variables, which may return a tuple or a dict.
    loss
        ``"squared"``, ``"absolute"``, ``"relative"``, ``"log"``, one of `nf.losses`, or any
        ``loss(value, action)`` for one draw. With a third argument it also receives the draw's
        dict of variables.
    actions
        Choose among these: a dict from a key to what the loss receives as `action`, or a list.
    start
        A first guess that gives the action's shape. It is needed only if the action is neither a
        scalar nor shaped like `value`.
    group
        ``"posterior_predictive"`` decides about a future observation.

    Raises
    ------
    FiducialError
        If the tails are too heavy for the action to exist, the loss returns NaN, or the variable
        is unidentified.
    """
    function = named_losses.resolve(loss)
    draws = Draws(idata, group)
    if isinstance(var, list | tuple):
        var = draws.resolved(var)
    closed = isinstance(function, named_losses.Loss)
    name = repr(function) if closed else getattr(function, "__name__", "<lambda>")
    name = name.replace("<lambda>", "the given")
    if actions is not None:
        return _among(Objective(draws, var, function), actions, name)
    if not isinstance(function, named_losses.Loss):
        return _numerical(Objective(draws, var, function), start, name)
    variable = draws.variable(var)
    variable.require_identified()
    if function.name != "squared":
        variable.require_real()
    choices = [best_in_closed_form(element, function) for element in variable.elements()]
    best = Choice(*map(variable.gather, zip(*choices, strict=True)))
    return Decision(
        best.action, best.risk, best.mcse, best.action_mcse, labels=variable.labels(), loss=name
    )


def _is_finite(losses: np.ndarray, diverges: bool | None) -> bool:
    """Whether a risk is finite: by the variable's law where that tells, and else by the draws."""
    return has_moment(losses, 1, np.nan if diverges is None else 0.0 if diverges else np.inf)


def _risk(values: np.ndarray, finite: bool) -> tuple[float, float]:
    if finite:
        mean, mcse = mean_and_mcse(values)
        return float(mean), mcse
    return (np.inf if values.max() >= -values.min() else -np.inf), np.nan


def _among(objective: Objective, actions: Any, name: str) -> Decision:
    if not isinstance(actions, Mapping):
        if isinstance(actions, str) or not np.iterable(actions):
            raise FiducialError(f"`actions` must be a dict or a list, but is {actions!r:.60}.")
        listed = actions.tolist() if hasattr(actions, "tolist") else actions
        actions = {tuple(x) if isinstance(x, list) else x: x for x in listed}
    if not actions or len(objective.draws.lead) > 2:
        raise FiducialError("Choosing among `actions` needs at least one, and a single data set.")
    losses = {}
    for key, action in actions.items():
        numeric = isinstance(action, list) or hasattr(action, "__array__")
        values = objective.listed(clean(f"actions[{key!r}]", action) if numeric else action)
        losses[key] = values = values.sum(axis=tuple(range(2, values.ndim)))
        if np.isnan(values).any():
            raise nan_loss(objective.label, values, repr(key))
    finite = {key: has_moment(values, 1) for key, values in losses.items()}
    if isinstance(objective.loss, named_losses.Loss) and objective.variable is not None:
        with np.errstate(all="ignore"):
            known = all(risk_is_finite(e, objective.loss) for e in objective.variable.elements())
        finite |= {
            k: known and np.isfinite(losses[k]).all() for k in losses if not callable(actions[k])
        }
    risks = {key: _risk(values, finite[key]) for key, values in losses.items()}
    best = min(losses, key=lambda key: (risks[key][0], losses[key].mean()))
    margins = {}
    for key, values in losses.items():
        with np.errstate(invalid="ignore"):
            excess = values - losses[best] if key != best else np.zeros(values.shape)
        # Infinite risks can still be ranked if their difference has a mean.
        if not finite[best] and risks[key][0] == risks[best][0] and not mean_is_estimable(excess):
            raise FiducialError(
                f"The actions {best!r} and {key!r} cannot be ranked: the tails of "
                f"`{objective.label}` are so heavy that both risks are infinite and their "
                'difference has no mean. Use a bounded loss or `loss="absolute"`.'
            )
        margins[key] = _risk(excess, finite[key] == finite[best])
    means = {key: risk for key, (risk, _) in risks.items()}
    return Decision(best, *risks[best], None, means, losses, margins, loss=name)


def _numerical(objective: Objective, start: Any, name: str) -> Decision:
    if len(objective.draws.lead) > 2:
        raise FiducialError("A loss function takes one data set: use `idata.sel(dataset=...)`.")
    starts, elementwise = _candidates(objective, start)
    shape = starts.shape[1:]
    flat = starts.reshape(len(starts), -1)

    def total(action: np.ndarray) -> np.ndarray:
        values = objective(action.reshape(shape)[()])
        return values if values.ndim == 2 else values.sum(axis=tuple(range(2, values.ndim)))

    action, error = (x.reshape(shape) for x in minimize_risk(total, flat, objective.label))
    objective.require_identified(action[()])
    values = objective(action[()]) if elementwise else total(action)
    parts = np.moveaxis(values.reshape(*values.shape[:2], -1), -1, 0)
    diverges = objective.diverges(action[()])
    if diverges and objective.diverges(action[()], (action + np.nan_to_num(error))[()]):
        raise no_action(objective.label, "its tails are so heavy that the mean loss is infinite")
    risk, mcse = np.transpose([_risk(part, _is_finite(part, diverges)) for part in parts])
    variable = objective.variable
    if variable is not None and variable.shape == shape:
        labels = variable.labels()
    else:
        labels = [f"action{list(index) or ''}" for index in np.ndindex(shape)]
    found = action, risk.reshape(values.shape[2:]), mcse.reshape(values.shape[2:]), error
    fields: list[Any] = [x if x.ndim else x.item() for x in found]
    return Decision(*fields, labels=labels, loss=name)


def _candidates(objective: Objective, start: Any) -> tuple[np.ndarray, bool]:
    """Actions to search from, and whether the loss has a value for each of their elements."""
    leaves = jax.tree.leaves(objective.value)
    if any(leaf.dtype.kind == "c" for leaf in leaves):
        raise FiducialError("A loss function needs real values: pass real and imaginary parts.")
    # Draws at evenly spaced ranks lie in every mode.
    grids = []
    for leaf in leaves:
        flat = leaf.reshape(-1, *leaf.shape[2:])[:: 1 + leaf.shape[0] * leaf.shape[1] // 4000] * 1.0
        ranked = np.quantile(flat, np.linspace(0.01, 0.99, 41), axis=0, method="nearest")
        grids.append(np.nan_to_num(ranked, posinf=0.0, neginf=0.0))
    columns = np.concatenate([grid.reshape(len(grid), -1) for grid in grids], axis=1)
    if start is not None:
        guess = np.asarray(clean("start", start), float)
        spread = np.multiply.outer(np.linspace(-0.5, 0.5, 5), np.where(guess, guess, 1.0))
        options = [guess + spread]
        if guess.shape == grids[0].shape[1:]:
            options = [np.concatenate([options[0], grids[0]])]
    else:
        scalars = columns[:, :8].T.ravel()
        options = [grid for grid in grids if grid.ndim > 1] + [scalars]
        options += [columns] * (len(grids) > 1)
    outcomes: list[tuple[np.ndarray, tuple[int, ...]]] = []
    failures = []
    for option in options:
        try:
            outcomes.append((option, objective(option[20 % len(option)]).shape[2:]))
        except (TypeError, ValueError, IndexError) as error:
            failures.append(error)
        if outcomes and outcomes[-1][1] == ():
            return option, False
    if not outcomes:
        raise FiducialError(
            f"The loss fails on actions of shape {[option.shape[1:] for option in options]}: "
            f"{failures[0]}. If the action has another shape, give a first guess as `start=`."
        ) from failures[0]
    option, shape = outcomes[0]
    return option, shape == option.shape[1:]
