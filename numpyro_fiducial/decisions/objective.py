"""A user's loss, evaluated at every draw of a result."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from numpyro_fiducial.decisions.variables import Draws, Variable, disagree
from numpyro_fiducial.decisions.vectorize import Vectorized
from numpyro_fiducial.errors import FiducialError


class Objective:
    """The loss of an action, as an array of shape (chain, draw, ...).

    `variable` is None where `var` gives a dict, or a tuple of unlike shapes, rather than an array.
    """

    def __init__(self, draws: Draws, var: Any, loss: Callable[..., Any]) -> None:
        self.draws, self.loss = draws, loss
        self.variable: Variable | None = None
        self._reads_draw = required_arguments(loss) == 3
        pick = Vectorized(var)
        if not callable(var) or isinstance(value := draws.apply(pick, draws.values), np.ndarray):
            self.variable = draws.variable(var)
            self.variable.require_identified()
            self.variable.require_numbers()
            value = self.variable.draws
        self.label: str = self.variable.name if self.variable else "function"
        self.value = value
        self._inputs = self._flat(value, draws.values)
        self._moved = None
        if draws.alternatives:
            if self.variable is None:
                moved = draws.apply(pick, draws.alternatives)
            else:  # identified, so it stays where it is
                moved = value[:1, : draws.alternatives[draws.names[0]].shape[1]]
            self._moved = self._flat(moved, draws.alternatives)
        self._function = Vectorized(self._call)

    def _flat(self, value: Any, variables: dict[str, np.ndarray]) -> tuple[Any, ...]:
        lead = len(self.draws.lead)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[lead:]), value)
        return (flat, self.draws.flat(variables)) if self._reads_draw else (flat,)

    def _call(self, inputs: tuple[Any, ...], action: Any) -> Any:
        return self.loss(inputs[0], action, *inputs[1:])

    def __call__(self, action: Any) -> np.ndarray:
        return self._evaluate(self._function, self._inputs, self.draws.lead, action)

    def listed(self, action: Any) -> np.ndarray:
        """The losses of an action that need not be a number, or that is its own loss function."""
        function = Vectorized(
            lambda inputs: action(inputs[0]) if callable(action) else self._call(inputs, action)
        )
        losses = self._evaluate(function, self._inputs, self.draws.lead)
        self._check(function, losses)
        return losses

    def diverges(self, action: Any, other: Any = None) -> bool | None:
        """Whether the loss, less that of an `other` action, has no mean under the variable's law.

        The law reaches far beyond the draws. None if it is unknown, or does not decide the loss.
        """
        if self.variable is None or self.variable.shape or self._reads_draw:
            return None
        law = next(self.variable.elements()).law
        if law is None:
            return None
        tails = np.array([1e-5, 1e-10])
        far = (np.r_[law.ppf(tails), law.isf(tails)],)

        def size(inputs: Any) -> np.ndarray:
            losses = self._function(inputs, action)
            losses = losses if other is None else losses - 1.0 * self._function(inputs, other)
            return np.abs(1.0 * losses).reshape(len(losses), -1).sum(axis=1)

        with np.errstate(invalid="ignore"):
            nearer, farther = (size(far).reshape(2, 2) * tails).T
        if np.isnan(nearer).any():
            return None
        # A mean exists if what the tail adds to it dies away. An overflow counts as growth.
        negligible = 1e-3 * size(self._inputs).mean() or np.inf
        return not np.all((farther <= nearer / 2) | (farther < negligible))

    def require_identified(self, action: Any) -> None:
        """Refuse a loss that reads something which the data do not determine."""
        if self._moved is not None:
            self._check(self._function, self(action), action)

    def _check(self, function: Vectorized, losses: np.ndarray, *action: Any) -> None:
        if self._moved is None:
            return
        moved = self._evaluate(function, self._moved, (1, -1, *self.draws.lead[2:]), *action)
        if disagree(losses, moved).any():
            raise FiducialError(
                f"The loss is unidentified, because {self.draws.why_unidentified().rstrip('.')}. "
                "Let it depend on estimable quantities only, such as fitted values."
            )

    def _evaluate(
        self, function: Vectorized, inputs: Any, lead: tuple[int, ...], *action: Any
    ) -> np.ndarray:
        losses = function(inputs, *action)
        if not isinstance(losses, np.ndarray) or losses.dtype.kind == "c":
            raise FiducialError("The loss must return a real number.")
        return losses.astype(float, copy=False).reshape(*lead, *losses.shape[1:])


def required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
