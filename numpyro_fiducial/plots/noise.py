"""A check of the noise law, from the noise that reproduces the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from numpyro_fiducial.decisions.intervals import tail_probability
from numpyro_fiducial.derived.stored import recall_carried, stored_noise, stored_unknowns
from numpyro_fiducial.distributions.tails import logit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import MISSING, Data, Equation, Values, located
from numpyro_fiducial.equation.density import log_likelihood
from numpyro_fiducial.equation.inverse import by_row, carried_noise, solved_noise
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import calls
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.arrays import take
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.plots.canvas import GREY, Axes, axes, finish, percent, plain
from numpyro_fiducial.results import InferenceData


@in_float64
def plot_noise(
    model: FiducialModel, idata: InferenceData, level: float = 0.95, *, ax: "Axes | None" = None
) -> Axes:
    """Check the noise law: the sorted noise behind the data, against what that law would give.

    Each draw of the unknowns implies noise that reproduces the data. It is shown as normal scores,
    so that under any right law it follows the diagonal. Points are medians over the draws; the
    band holds each sorted value with probability `level`. A censored value is drawn at random
    beyond its bound.
    """
    tail = tail_probability(level, "both")
    structure = model._structure(calls.restore(idata))
    equation, data = structure.equation, structure.data
    if structure.route in ("solve", "sets") or any(
        equation.law(data, {}, name).event_dim
        for name in solved_noise(equation)
        if name not in equation.shaped_noise
    ):
        raise FiducialError(
            "A check of the noise needs continuous data with more values than unknowns, and noise "
            "whose law is given element by element."
        )
    params = stored_unknowns(equation, idata)
    effects = {name: stored_noise(idata, name) for name in carried_noise(equation)}
    count = len(next(iter(params.values())))
    some = np.linspace(0, count - 1, np.clip(10**6 // equation.num_rows, 9, 400)).astype(int)
    odds, terms = map(np.asarray, _noise_odds(equation, data, *take((params, effects), some)))
    if data.status is not None:
        # A censored row's term is the log probability of the tail in which its noise lies.
        upper = np.abs(terms - special.log_expit(-odds)) < np.abs(terms - special.log_expit(odds))
        beyond = special.logit(np.exp(terms) * np.random.default_rng(0).random(odds.shape))
        odds = np.where(located(data), odds, np.where(upper, -beyond, beyond))
        odds = odds[:, np.asarray(data.status) != MISSING]
    scores = -np.sign(odds) * special.ndtri_exp(special.log_expit(-np.abs(odds)))
    size = scores.shape[1]
    rank = np.arange(1, size + 1)
    low, expected, high = (
        special.ndtri(special.betaincinv(rank, size + 1 - rank, p)) for p in (tail, 0.5, 1 - tail)
    )
    ax = axes(ax)
    label = f"{percent(level)} band under the stated law"
    ax.fill_between(expected, low, high, color="C0", alpha=0.2, linewidth=0, label=label)
    ax.plot(expected, expected, "--", color=GREY, linewidth=1)
    found = np.median(np.sort(scores, axis=1), axis=0)
    label = plain("noise " + ", ".join(solved_noise(equation)))
    ax.plot(expected, found, "ko", markersize=np.clip(40 / size**0.5, 1.5, 4), label=label)
    return finish(ax, "expected normal score", "normal score of the sorted noise", loc="upper left")


@kernel
def _noise_odds(equation: Equation, data: Data, params: Values, effects: Values) -> Any:
    """For each draw and row, the log odds of its noise, and its term of the log likelihood."""

    def one(params: Values, effects: Values) -> Any:
        carried = recall_carried(equation, data.leaves, params, effects)
        terms, noise = log_likelihood(equation, data, params, carried)
        odds = {
            name: logit(equation.law(data, params | noise, name), noise[name])
            for name in solved_noise(equation)
        }
        return jnp.asarray(by_row(equation, odds)), terms

    return jax.vmap(one)(params, effects)
