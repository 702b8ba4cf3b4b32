"""Recognise a model of counts, and refuse those that have no set-valued fiducial."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_fiducial.distributions.standard import family_of
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.dataset import describe_column, describe_row
from numpyro_fiducial.equation.graph import output_indices
from numpyro_fiducial.equation.search import unknowns_at
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import on_host
from numpyro_fiducial.structure.record import Geometry, Structure

PARAMETERS = {
    dist.BinomialProbs: "probs",
    dist.BernoulliProbs: "probs",
    dist.BinomialLogits: "logits",
    dist.BernoulliLogits: "logits",
    dist.Poisson: "rate",
}
GRID = np.sinh(np.linspace(-3, 3, 41)) + 0.013
ONE_EACH = (
    "Counts have a fiducial only where each has one unknown of its own. Add up counts that share "
    "an unknown (Bernoulli trials make one binomial count), give each group its own probability "
    "or rate, and compare groups with `.derive`. Regression on counts is not supported."
)


class Survey(NamedTuple):
    """Each law's parameter along `GRID` and at both ends of z, and what it depends on."""

    unknowns: Any
    parameter: Any
    limits: Any
    reads: Any
    trials: Any


def is_discrete(equation: Equation) -> bool:
    """Whether any observed site generates whole numbers."""
    dtypes = (equation.program.aval("generated", site).dtype for site in equation.site_names)
    return not all(np.issubdtype(dtype, np.inexact) for dtype in dtypes)


def classify_counts(equation: Equation, data: Data, guess: np.ndarray) -> Structure:
    """The structure of a model of counts, whose `base` gives the row of each unknown."""
    _check_sites(equation, data)
    survey = on_host(survey_counts(equation, data))
    _check_counts(equation, data.y, survey.trials)
    if not (reading := survey.reads.sum(axis=1) == 1).all():
        row = int(reading.argmin())
        raise FiducialError(
            f"Count {describe_row(equation, row)} depends on {survey.reads[row].sum()} unknowns "
            f"at these arguments. {ONE_EACH}"
        )
    if not (read := survey.reads.sum(axis=0) == 1).all():
        name = describe_column(equation, int(read.argmin()))
        raise FiducialError(f"Unknown {name} does not enter exactly one count. {ONE_EACH}")

    kinds, parameter = parameter_names(equation), survey.parameter
    with np.errstate(invalid="ignore"):
        steps = np.diff(parameter, axis=0)
        steps[np.abs(steps) <= 1e-14 * np.abs(parameter[1:])] = 0
    if (turns := (steps > 0).any(axis=0) & (steps < 0).any(axis=0)).any():
        raise FiducialError(
            f"The law of {describe_row(equation, int(turns.argmax()))} is not monotone in its "
            "unknown, so one draw fits several intervals. Constrain the unknown to leave one."
        )
    valid = (parameter > 0) & ((parameter < 1) | (kinds == "rate"))
    valid = np.where(kinds == "logits", np.isfinite(parameter), valid)
    if not (possible := valid.any(axis=0) | (survey.limits > 0).any(axis=0)).all():
        raise FiducialError(
            f"The law of {describe_row(equation, int(possible.argmin()))} has no positive rate or "
            "probability at any value of its unknown. Check that exposures are positive."
        )
    base = survey.reads.argmax(axis=0)
    nearest = np.where(valid, np.abs(GRID)[:, None], np.inf).argmin(axis=0)
    geometry = Geometry(GRID[nearest][base], None, np.ones_like(guess), None, None, None)
    return Structure("set-valued", "sets", equation, data, geometry, base)


def _family(equation: Equation, site: str) -> type | None:
    template: Any = equation.program.parts["law"].get(site)
    return None if template is None else family_of(object.__new__(template.kind), PARAMETERS)


def parameter_names(equation: Equation) -> np.ndarray:
    """For each row, the name of its law's parameter."""
    names = [PARAMETERS[_family(equation, site)] for site in equation.site_names]
    return np.repeat(names, [rows.stop - rows.start for rows in equation.rows.values()])


def _check_sites(equation: Equation, data: Data) -> None:
    program = equation.program
    for site in equation.site_names:
        if _family(equation, site) is None or program.reads("law", site) & {*equation.noise_names}:
            raise FiducialError(
                f"The model has discrete data, so site {site!r} must be an observed "
                "`numpyro.sample` site with a binomial, Bernoulli or Poisson law that reads no "
                "other noise. Fit continuous data in a model of their own."
            )
        template: Any = program.parts["law"][site]
        trials = [part for key, part in template.parts if key == "total_count"]
        atoms = [program.graph.outputs[i] for part in trials for i in output_indices(part)]
        if not program.graph.sources(atoms).isdisjoint(program.inputs.values()):
            raise FiducialError(
                f"The number of trials of site {site!r} is unknown. Pass it as an argument."
            )
    if data.status is not None:
        raise FiducialError("Counts cannot be masked or censored. Leave those counts out.")
    if equation.num_rows != equation.num_unknowns:
        raise FiducialError(
            f"The model has {equation.num_rows} counts for {equation.num_unknowns} unknowns. "
            + ONE_EACH
        )


def is_count(y: Any, trials: Any) -> Any:
    """Which values are possible counts."""
    return (y >= 0) & (y <= trials) & (y.round() == y) & (trials.round() == trials)


def _check_counts(equation: Equation, y: np.ndarray, trials: np.ndarray) -> None:
    if not (valid := is_count(y, trials)).all():
        row = int(valid.argmin())
        out_of = f" out of {trials[row]:g} trials" if np.isfinite(trials[row]) else ""
        raise FiducialError(
            f"Observation {describe_row(equation, row)} is {y[row]:g}{out_of}, which is not a "
            "count. Give whole numbers from 0 up to any number of trials, not shares or rates."
        )


def _read_laws(equation: Equation, data: Data, params: Values) -> tuple[Array, Array]:
    """For each row, its law's parameter and its number of trials, which is infinite for Poisson."""
    parameter, trials = {}, {}
    for site in equation.site_names:
        law, name = equation.law(data, params, site), PARAMETERS[_family(equation, site)]
        count = getattr(law, "total_count", jnp.inf if name == "rate" else 1)
        parameter[site] = jnp.broadcast_to(getattr(law, name), equation.shape(site))
        trials[site] = jnp.broadcast_to(count, equation.shape(site))
    return equation.flatten(parameter), equation.flatten(trials)


def read_parameter(equation: Equation, data: Data, z: Array) -> Array:
    """For each row, the probability, log odds or mean of its law."""
    return _read_laws(equation, data, equation.unknowns(data, z))[0]


def read_limits(equation: Equation, data: Data) -> tuple[Array, Array]:
    """Each row's parameter, and its number of trials, at z = -inf and at z = inf."""
    ends = jnp.array([[-jnp.inf], [jnp.inf]]) * jnp.ones(equation.num_unknowns)
    return jax.vmap(lambda p: _read_laws(equation, data, p))(unknowns_at(equation, data, ends))


@kernel
def survey_counts(equation: Equation, data: Data) -> Survey:
    """What the laws do as all coordinates of z move together."""
    grid = GRID[:, None] * np.ones(equation.num_unknowns)
    jacobian = jax.jacfwd(lambda z: read_parameter(equation, data, z))
    limits, trials = read_limits(equation, data)
    return Survey(
        unknowns=unknowns_at(equation, data, grid),
        parameter=jax.vmap(lambda z: read_parameter(equation, data, z))(grid),
        limits=limits,
        reads=(jnp.abs(jax.vmap(jacobian)(grid[::10])) > 0).any(axis=0),
        trials=trials[0],
    )
