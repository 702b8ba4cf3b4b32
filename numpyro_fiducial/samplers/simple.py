"""As many equations as unknowns: independent draws of the noise, each solved for the unknowns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, Values
from numpyro_fiducial.equation.noise import draw_pivots
from numpyro_fiducial.equation.search import (
    Search,
    has_second_root,
    is_possible,
    overshoots,
    roots,
    roots_from,
    unknowns_at,
)
from numpyro_fiducial.equation.solve import residual
from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.numerics.arrays import namespace, on_host, take
from numpyro_fiducial.numerics.batching import Report, batched, ignore
from numpyro_fiducial.numerics.control import repeat
from numpyro_fiducial.numerics.keys import next_key
from numpyro_fiducial.samplers import sobol
from numpyro_fiducial.samplers.draws import Draws
from numpyro_fiducial.structure.record import Structure

NUM_CHECKED = 256
MAX_ROUNDS = 400

Solver = Callable[[Values, Values], Values]


class _Solutions(NamedTuple):
    """Draws of the noise with their unknowns. Those not `kept` have no solution."""

    params: Values
    pivots: Values
    kept: Any
    on_boundary: Any


class _Tally(NamedTuple):
    solutions: _Solutions
    rounds: Any
    num_kept: Any
    missed_root: Any


@np.errstate(all="ignore")
def draw(
    structure: Structure,
    data: Data,
    key: Any,
    count: int,
    solve: Solver | None = None,
    verify: bool = True,
    report: Report = ignore,
) -> Draws:
    """`count` independent draws. Traceable in `data` and `key`.

    With one unknown, a draw that overshoots the constraint goes on the boundary. Other draws
    without a solution are replaced.

    Parameters
    ----------
    solve
        The user's solution, from `options.bind_solve`.
    verify
        Whether to check that `solve` solves the equation, and that no other solution exists.
    """
    equation, geometry = structure.equation, structure.geometry
    search = Search(equation, data, geometry.centre, geometry.unit)
    xp, size = namespace(data, key), max(count, NUM_CHECKED)

    def attempt(rounds: Any) -> _Tally:
        stream = next_key(key, rounds)
        if structure.sobol_length:
            pivots = sobol.draw_pivots(equation, data, stream, size, structure.sobol_length)
        else:
            pivots = on_host(draw_pivots(equation, data, stream, size, equation.noise_names))
        solutions, missed_root = _solve_all(search, pivots, solve, verify, report)
        return _Tally(solutions, rounds + 1, solutions.kept.sum(), missed_root)

    def top_up(tally: _Tally) -> _Tally:
        new = attempt(tally.rounds)
        both = jax.tree.map(lambda *parts: xp.concatenate(parts), tally.solutions, new.solutions)
        merged = take(both, xp.argsort(~both.kept, stable=True)[:size])
        num_kept = tally.num_kept + new.num_kept
        return _Tally(merged, new.rounds, num_kept, tally.missed_root | new.missed_root)

    def running(tally: _Tally) -> Any:
        hopeful = (tally.num_kept + 5) * MAX_ROUNDS > size * tally.rounds
        return (tally.num_kept < size) & hopeful & ~tally.missed_root

    if xp is np:
        first = attempt(0)
    else:
        # Starting empty puts the solver into the trace once, not twice.
        zero = 0 * (xp.asarray(key)[0] + xp.isnan(data.y[0])).astype(int)
        shapes = jax.eval_shape(attempt, zero)
        first = jax.tree.map(lambda s: xp.zeros(s.shape, s.dtype), shapes)._replace(rounds=zero)
    tally = repeat(running, top_up, first)

    status = _status(search, tally, solve is not None, verify or solve is None)
    params, pivots, _, on_boundary = take(tally.solutions, slice(count))
    if equation.shaped_noise:
        pivots = on_host(_standard_noise(equation, data, params, pivots))
    unsolved_share = 1 - tally.num_kept / (size * tally.rounds)
    return Draws(params, pivots, status, {"on_boundary": on_boundary}, unsolved_share)


def _solve_all(
    search: Search, pivots: Values, solve: Solver | None, verify: bool, report: Report
) -> tuple[_Solutions, Any]:
    """Solve each draw, and tell whether one was left unsolved although it must have a root."""
    equation, data = search.equation, search.data
    if solve is None:
        z = roots(search, pivots, report)
        params, solved = on_host(unknowns_at(equation, data, z)), z[:, 0] == z[:, 0]
    else:
        params, solved = on_host(_apply_solver(equation, data, solve, pivots))
    xp = namespace(solved)
    solutions = _Solutions(params, pivots, solved, xp.zeros_like(solved))
    if xp is np and solved.all():
        return solutions, np.False_
    if equation.num_unknowns > 1:
        if solve is None or not verify:
            return solutions, xp.asarray(False)
        dropped = take(solutions, xp.argsort(solved, stable=True)[:NUM_CHECKED])
        z = roots_from(search, dropped.pivots, xp.tile(search.centre, (NUM_CHECKED, 1)))
        return solutions, xp.any(~dropped.kept & xp.isfinite(z[:, 0]))
    place, has_root = overshoots(search, pivots)
    on_boundary = ~solved & xp.isinf(place[:, 0])
    params = jax.tree.map(
        lambda inside, edge: xp.where(solved, inside.T, edge.T).T,
        params,
        on_host(unknowns_at(equation, data, place)),
    )
    return _Solutions(params, pivots, solved | on_boundary, on_boundary), (has_root & ~solved).any()


def _visible_noise(equation: Equation, data: Data, pivots: Values) -> Values:
    """The noise as `solve=` gets it: each site's value, unless that depends on an unknown.

    Then it is the standard value, or a uniform one if the standard law depends on the unknown.
    """
    program, shaped = equation.program, equation.shaped_noise
    hidden = {*equation.unknown_names, *shaped}
    plain = [name for name in pivots if hidden.isdisjoint(program.reads("noise", name))]
    uniform = {name: jax.nn.sigmoid(pivots[name]) for name in shaped if name in pivots}
    return pivots | program.read("noise", data.leaves, pivots, plain) | uniform


@kernel
def _apply_solver(
    equation: Equation, data: Data, solve: Solver, pivots: Values
) -> tuple[Values, Array]:
    def one(pivots: Values) -> tuple[Values, Array]:
        params = solve(_visible_noise(equation, data, pivots), equation.unflatten(data.y))
        valid = jnp.array(True)
        for name, value in params.items():
            valid &= jnp.isfinite(value).all()
            if not jnp.iscomplexobj(value):
                valid &= jnp.all(equation.constraint(data, params, name)(value))
        return params, valid

    return jax.vmap(one)(pivots)


@kernel
def _standard_noise(equation: Equation, data: Data, params: Values, pivots: Values) -> Values:
    return jax.vmap(lambda *draw: equation.noise_from_pivots(data, *draw))(params, pivots)


def _status(search: Search, tally: _Tally, users_solver: bool, verify: bool) -> Any:
    equation, data = search.equation, search.data
    solutions, xp = tally.solutions, namespace(tally)
    solved = solutions.kept & ~solutions.on_boundary
    wrong, several, collapsed = tally.missed_root, xp.asarray(False), xp.asarray(False)
    if verify:
        checked = take(solutions, _sample_with_extremes(solutions.params, solved))
        z, collapsed = on_host(_inspect(equation, data, checked.params, checked.pivots))
        several = has_second_root(search, checked.pivots, z) & solved.any()
        if users_solver:
            wrong |= solved.any() & on_host(
                _misses(equation, data, checked.params, checked.pivots, z)
            )
    possible = solved.any()
    if equation.num_unknowns == 1 and (xp is jnp or not possible):
        possible |= is_possible(search, take(solutions.pivots, slice(NUM_CHECKED)))
    failures = {
        Status.IMPROPER: collapsed & (solved.sum() > 1),
        Status.NOT_UNIQUE: several,
        Status.NOT_REPRODUCED: wrong,
        Status.NO_SOLUTION: ~solutions.kept.all() | ~possible,
    }
    return xp.select(list(failures.values()), list(map(int, failures)), int(Status.OK))


def _sample_with_extremes(params: Values, solved: Any) -> Any:
    """Indices of solved draws: the first few, and those where an unknown is least or greatest."""
    xp, extremes = namespace(params, solved), []
    for value in params.values():
        flat = value.real.reshape(len(solved), -1)[:, : NUM_CHECKED // 8]
        extremes.append(xp.where(solved[:, None], flat, np.inf).argmin(axis=0))
        extremes.append(xp.where(solved[:, None], flat, -np.inf).argmax(axis=0))
    order = xp.argsort(~solved, stable=True)
    first = order[np.arange(NUM_CHECKED) % xp.maximum(solved.sum(), 1)]
    return xp.concatenate([*extremes, first])[:NUM_CHECKED]


@kernel
def _inspect(equation: Equation, data: Data, params: Values, pivots: Values) -> tuple[Array, Array]:
    """The draws in z, and whether a row's noise has shrunk to the rounding error of the data."""
    effect, size = jax.vmap(lambda draw, u: residual(equation, data, draw, u, data.y))(
        params, _of_neighbours(pivots)
    )
    lost = jnp.abs(effect) <= 16 * jnp.finfo(float).eps * size + 1e-290
    z = jax.vmap(lambda draw: equation.coordinates(data, draw))(params)
    return z, jnp.any(lost.mean(axis=0) > 0.75)


def _of_neighbours(pivots: Values) -> Values:
    return jax.tree.map(lambda value: jnp.roll(value, 1, axis=0), pivots)


@kernel
def _misses(equation: Equation, data: Data, params: Values, pivots: Values, z: Array) -> Array:
    """Whether a draw misses the data by more than rounding and a millionth of the noise."""
    plain = dataclasses.replace(equation, relaxed=True)

    def error(inputs: tuple[Values, Values, Values]) -> tuple[Array, Array, Array]:
        params, own, other = inputs

        def mismatch(point: Array, noise: Values) -> tuple[Array, Array]:
            return residual(plain, data, plain.unknowns(data, point), noise, data.y)

        point = plain.coordinates(data, params)
        jacobian, size = jax.jacfwd(mismatch, has_aux=True)(point, own)
        size += jnp.abs(jacobian) @ jnp.abs(point)
        return jnp.abs(mismatch(point, own)[0]), size, jnp.abs(mismatch(point, other)[0])

    others = _of_neighbours(pivots)
    miss, size, effect = batched(error, (params, pivots, others), equation.num_rows**2)
    tolerance = 1e-6 * jnp.nanmedian(effect, axis=0) + 1e3 * jnp.finfo(float).eps * size
    # A draw that rounds onto its boundary cannot be put back into the equation.
    return jnp.any(~(miss <= tolerance) & jnp.isfinite(z).all(axis=1, keepdims=True))
