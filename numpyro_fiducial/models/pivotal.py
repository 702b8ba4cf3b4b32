"""Ready models that are drawn from pivots, because the plain Jacobian covers too seldom."""

from typing import Any

import numpy as np

from numpyro_fiducial.equation.dataset import bind
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.bound import bind_function
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.fitting.problem import Problem, with_statistics
from numpyro_fiducial.models.ready import ReadyModel
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.structure.record import Geometry, Kind, Route, Structure


def unprobed(kind: Kind, route: Route, equation: Any, data: Any, guess: np.ndarray) -> Structure:
    """The structure of a model that is known to have no group, without a fit."""
    geometry = Geometry(guess, None, np.ones_like(guess), None, None, None)
    return Structure(kind, route, equation, data, geometry, np.arange(len(guess)))


class PivotalModel(ReadyModel):
    """A model without a group, whose `solve` solves chosen combinations of its reduced equations.

    That is another fiducial than the full model's, so it serves wherever the statistics are not
    None, and the reduced model may have more equations than unknowns.
    """

    def _statistics(self, call: Call) -> tuple[Any, tuple[Any, Any, np.ndarray]]:
        """The statistics, or None where the pivots do not apply; and the bound full model."""
        assert self.reduced is not None
        equation, data, _ = bound = bind(self.fn, call.args, call.kwargs)
        if data.status is not None:
            return None, bound
        return self.reduced[0](equation.unflatten(data.y), *call.args, **call.kwargs), bound

    def _structure(self, call: Call) -> Structure:
        values, bound = self._statistics(call)
        if values is None:
            return self._classify(*bound)
        return unprobed("generalized", "chain", *bound)

    def _problem(self, call: Call, *, full: bool = False) -> Problem:
        assert self.reduced is not None and self.solve is not None
        declared = self._declare(*call.args, **call.kwargs)
        values, (equation, data, _) = self._statistics(call)
        if values is None:
            return super()._problem(call, full=True)
        statistics, reduced = self.reduced
        values = {name: np.array(value, float) for name, value in values.items()}
        bound = bind(with_statistics, (values, reduced, call.args, call.kwargs), {})
        structure = unprobed("simple", "solve", *bound)
        noise = {name: np.zeros(bound[0].shape(name)) for name in bound[0].noise_names}
        solve = bind_function("solve", self.solve, call, noise, values)
        return Problem(
            *(self.fn, call, equation, data, structure, "generalized"),
            statistics=statistics,
            solve=solve,
            declared=declared,
            trusted=True,
        )

    @in_float64
    def density_model(self, *args: Any, **kwargs: Any) -> Any:
        """The fiducial density as a NumPyro model, at data to which the pivots do not apply."""
        if not (args or kwargs) or self._statistics(self._call(args, kwargs))[0] is not None:
            raise FiducialError(
                f"`{self.fn.__name__}` is drawn from pivots, which have no density in closed form. "
                "Use `.sample`, or write the model as your own function for the Jacobian form."
            )
        return super().density_model(*args, **kwargs)
