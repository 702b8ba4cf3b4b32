"""A model at one data set, analysed and ready to draw from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from numpyro_fiducial.equation.core import Data, Equation
from numpyro_fiducial.equation.dataset import with_observed
from numpyro_fiducial.fitting.calls import Call
from numpyro_fiducial.numerics.batching import Report, ignore
from numpyro_fiducial.samplers.run import Completed, complete, run
from numpyro_fiducial.structure.record import Kind, Structure


class Declared(NamedTuple):
    """What a ready model knows about its own fiducial at one data set, by variable.

    `laws` holds `Law.to_json()` strings, and `moments` the ends of the range of finite moments.
    """

    kind: Kind | None = None
    guarantees: Mapping[str, Any] = {}
    laws: Mapping[str, Any] = {}
    moments: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Problem:
    """Everything that is fixed before drawing.

    Attributes
    ----------
    equation, data
        Those of the user's full model.
    structure
        That of the model that is sampled, which is the reduced one if `statistics` is set.
    """

    fn: Callable[..., Any]
    call: Call
    equation: Equation
    data: Data
    structure: Structure
    kind: Kind
    statistics: Callable[..., Any] | None = None
    solve: Any = None
    declared: Declared = field(default_factory=Declared)
    invariant: Any = None
    trusted: bool = False

    def draw(
        self,
        key: Any,
        num_chains: int,
        num_samples: int,
        observed: Mapping[str, Any] | None = None,
        *,
        keep_noise: bool = False,
        report: Report = ignore,
    ) -> Completed:
        """Draws at these data, or at other observed values. Traceable in `key` and `observed`."""
        structure = self.structure
        data, solve = (structure.data, self.solve) if observed is None else self.observing(observed)
        draws = run(structure, data, key, num_chains, num_samples, solve, report, not self.trusted)
        return complete(structure, data, key, draws, keep_noise=keep_noise)

    def observing(self, observed: Mapping[str, Any]) -> tuple[Data, Any]:
        """The data that are sampled, and the user's `solve`, at other observed values."""
        program, data = self.equation.program, with_observed(self.equation, self.data, observed)
        # The options also get the model's arguments, where the old data must not linger. An
        # argument from which the data were only computed has no new value, and becomes NaN.
        new = {}
        for site, value in observed.items():
            for var in program.sources("observed", site):
                old = self.data.leaves[program.leaf_inputs.index(var)]
                direct = var is program.atoms("observed", site)[0]
                if direct or np.issubdtype(old.dtype, np.inexact):
                    new[id(old)] = value if direct else np.full_like(old, np.nan)

        def renewed(tree: Any, *, cast: bool) -> Any:
            def renew(old: Any) -> Any:
                value = new.get(id(old), old)
                return jnp.asarray(value, old.dtype) if cast and value is not old else value

            return jax.tree.map(renew, tree)

        if self.statistics is not None:
            args, kwargs = renewed((self.call.args, self.call.kwargs), cast=False)
            values = self.statistics(self.equation.unflatten(data.y), *args, **kwargs)
            reduced = self.structure.data
            reduced = reduced._replace(leaves=renewed(reduced.leaves, cast=True))
            data = with_observed(self.structure.equation, reduced, values)
        return data, renewed(self.solve, cast=True)


def with_statistics(values: dict[str, Any], fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """A reduced model, observing the statistics `values`."""
    with handlers.condition(data=values):
        fn(*args, **kwargs)
