"""Decide which kind of fiducial an equation has at its data, and how to draw from it."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_fiducial.distributions.standard import bounds, has_density, innermost
from numpyro_fiducial.equation import implicit
from numpyro_fiducial.equation.compiled import kernel
from numpyro_fiducial.equation.core import Data, Equation, located
from numpyro_fiducial.equation.density import Jacobian, site_scales
from numpyro_fiducial.equation.inverse import carried_noise, closed_form, is_invertible
from numpyro_fiducial.equation.noise import host_law
from numpyro_fiducial.equation.status import Status, failure
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.limits import MAX_DESIGN_ENTRIES, check_limit
from numpyro_fiducial.structure.aliases import find_aliases
from numpyro_fiducial.structure.counts import classify_counts, is_discrete
from numpyro_fiducial.structure.fit import Fit, climb, has_heavy_tails, stand_in
from numpyro_fiducial.structure.latent import classify_latent
from numpyro_fiducial.structure.locate import locate
from numpyro_fiducial.structure.probes import Symmetry, find_symmetry
from numpyro_fiducial.structure.record import Geometry, Structure
from numpyro_fiducial.structure.starts import best_of_many

# Beyond this many unknowns independent proposals seldom fit, and NUTS is used.
MAX_CHAIN_UNKNOWNS = 30


def classify(equation: Equation, data: Data, guess: np.ndarray) -> Structure:
    """The structure of `equation` at `data`, or an error that says why it has no fiducial."""
    if is_discrete(equation):
        return classify_counts(equation, data, guess)
    rows, unknowns = equation.num_rows, equation.num_unknowns
    check_limit("entries in ∂G/∂θ (observations × unknowns)", rows * unknowns, MAX_DESIGN_ENTRIES)
    if not located(data).any():
        raise FiducialError(
            f"No fiducial exists, as every value of site(s) {equation.site_names} is censored or "
            "masked. At least one value must be observed for each unknown."
        )
    if equation.num_noise < rows:
        raise FiducialError(
            f"Site(s) {equation.site_names} hold {rows} observations, but the noise "
            f"{equation.noise_names} has only {equation.num_noise} value(s). Each observation "
            "needs its own noise: draw it inside `numpyro.plate`, or with `.expand`."
        )
    if located(data).sum() <= unknowns and equation.free is None:
        selected = _select(equation, data, guess, 1 + np.abs(guess))
        if selected is not None:
            return selected
    if rows == unknowns and data.status is None:
        return _simple(equation, data, guess)
    _require_density(equation, data)
    if carried_noise(equation):
        latent = classify_latent(equation, data, guess)
        if equation.free is not None:
            return latent
        return _select(equation, data, latent.geometry.centre, latent.geometry.unit) or latent
    return _overdetermined(equation, data, guess)


def classify_with_factor(
    equation: Equation, data: Data, guess: np.ndarray, factor: Any
) -> Structure:
    """The structure of the likelihood times `factor`, which takes the Jacobian's place."""
    _require_density(equation, data)
    return replace(
        _overdetermined(equation, data, guess, as_written=True),
        kind="generalized",
        jacobian=Jacobian(factor=factor),
        invariant=False,
        group=False,
        explicit_group=False,
    )


def _select(equation: Equation, data: Data, z: np.ndarray, unit: np.ndarray) -> Structure | None:
    if (aliases := find_aliases(equation, data, z, unit)) is None:
        return None
    inner = classify(replace(equation, free=aliases.free), data, z[list(aliases.free)])
    return replace(inner, kind="selected", aliases=aliases.basis)


def _simple(equation: Equation, data: Data, guess: np.ndarray) -> Structure:
    centre, unit = locate(equation, data, guess)
    geometry = Geometry(centre, None, unit, None, None, None)
    structure = Structure("simple", "solve", equation, data, geometry, np.arange(len(guess)))
    if equation.num_noise > equation.num_rows or _without_density(equation, data):
        return structure
    try:
        equation = _invertible(equation, data, centre)
    except FiducialError:
        return structure  # solving for the unknowns needs no inverse in the noise
    symmetry = find_symmetry(equation, data, centre, unit)
    return replace(
        structure,
        equation=equation,
        geometry=geometry._replace(funnel=symmetry.funnel),
        jacobian=Jacobian(slope=symmetry.slope),
        group=symmetry.group,
        explicit_group=symmetry.explicit_group,
    )


def _overdetermined(
    equation: Equation, data: Data, guess: np.ndarray, *, as_written: bool = False
) -> Structure:
    equation = _invertible(equation, data, guess)
    objective = stand_in(equation, data)

    def symmetry_at(fit: Fit) -> Symmetry | None:
        return find_symmetry(equation, data, fit.z, fit.unit, fit.spread) if fit.found else None

    fit = climb(equation, data, objective, guess, rough=True)
    symmetry = symmetry_at(fit)
    if symmetry is None or not symmetry.explicit_group:
        fit = best_of_many(equation, data, objective, guess)
        symmetry = symmetry_at(fit)
    if symmetry is None:
        raise failure(equation, Status.IMPROPER if fit.unbounded else Status.NO_FIT)
    if equation.free is None and not as_written and (not symmetry.explicit_group or fit.deficient):
        selected = _select(equation, data, fit.z, fit.unit)
        if selected is not None:
            return selected
    if not as_written and (relaxed := _relax(equation, data, fit, symmetry)) is not None:
        return relaxed
    if equation.blocks is not None:
        equation = replace(equation, blocks=implicit.find_blocks(equation, data, fit.z))
        implicit.check_monotone(equation, data, fit.z)
    if data.status is not None:
        _check_censoring(equation)

    geometry = Geometry(
        fit.z, fit.spread, fit.unit, symmetry.funnel, objective.noise_centre, objective.noise_spread
    )
    structure = Structure(
        kind="conditional" if symmetry.invariant else "generalized",
        route="chain" if len(guess) <= MAX_CHAIN_UNKNOWNS else "nuts",
        equation=equation,
        data=data,
        geometry=geometry,
        base=symmetry.base,
        jacobian=_jacobian(equation, data, symmetry),
        invariant=symmetry.invariant,
        group=symmetry.group,
        explicit_group=symmetry.explicit_group,
        heavy_tailed=has_heavy_tails(equation, data),
    )
    fit = _refine(structure)
    return replace(structure, geometry=geometry._replace(centre=fit.z, spread=fit.spread), fit=fit)


def _refine(structure: Structure) -> Fit:
    """Climb the likelihood itself, and refuse data at which it has infinite mass."""
    equation, data, geometry = structure.equation, structure.data, structure.geometry
    objective = structure.objective
    fit = climb(equation, data, objective, geometry.centre, rough=structure.explicit_group)
    if fit.unbounded or (structure.explicit_group and _ties_diverge(structure, fit)):
        raise failure(equation, Status.IMPROPER)
    return fit


def _ties_diverge(structure: Structure, fit: Fit) -> bool:
    """Whether tied values hold infinite mass at a vanishing scale, perhaps behind a valley."""
    equation, data = structure.equation, structure.data
    values = data.y[located(data)]
    shrink = -np.sign(structure.geometry.funnel.sum(axis=0))
    if not shrink.any() or 4 * np.unique(values).size > 3 * values.size + 3:
        return False
    for _ in range(6):
        last, fit = fit, climb(equation, data, structure.objective, fit.z + 3 * shrink)
        if fit.unbounded:
            return True
        if not fit.found or ((fit.z - last.z) * shrink).max() < 2:
            return False
    return True


def _relax(equation: Equation, data: Data, fit: Fit, symmetry: Symmetry) -> Structure | None:
    """A lone location under a constraint is drawn without it, and then put on its boundary."""
    if equation.num_columns > 1 or symmetry.explicit_group or not equation.constrained[0]:
        return None
    relaxed = replace(equation, relaxed=True)
    low, value, high = np.asarray(_range(equation, data, fit.z))
    objective = stand_in(relaxed, data)
    free = climb(relaxed, data, objective, value[None])
    if not free.found or not find_symmetry(relaxed, data, free.z, free.unit).explicit_group:
        return None
    structure = _overdetermined(relaxed, data, free.z)
    return replace(structure, bounds=(float(low), float(high)), explicit_group=False)


@kernel
def _range(equation: Equation, data: Data, z: jax.Array) -> jax.Array:
    """The lone unknown's lower bound, its value at z, and its upper bound."""
    ((name, value),) = equation.unknowns(data, z).items()
    low, high = bounds(innermost(equation.constraint(data, {}, name)))
    ends = low, value, high
    return jax.numpy.stack([jax.numpy.asarray(end, float).reshape(()) for end in ends])


def _jacobian(equation: Equation, data: Data, symmetry: Symmetry) -> Jacobian:
    if symmetry.slope is not None:
        return Jacobian(slope=symmetry.slope)
    if symmetry.invariant:
        return Jacobian(base=symmetry.base)
    return Jacobian(row_scale=site_scales(equation, data))


def _invertible(equation: Equation, data: Data, z: np.ndarray) -> Equation:
    if is_invertible(equation):
        return equation
    if equation.num_noise > equation.num_rows:
        raise FiducialError(
            f"Site(s) {equation.site_names} have more noise than observations, and no noise site "
            "that each observation can be solved for. Give each observed site a noise site of "
            "its own shape that enters once, as in `mean + sigma * u`."
        )
    return replace(equation, blocks=implicit.find_blocks(equation, data, z))


def _without_density(equation: Equation, data: Data) -> list[str]:
    laws = {name: host_law(equation, data, name) for name in equation.noise_names}
    return [
        name
        for name, law in laws.items()
        if not has_density(law) or not np.issubdtype(equation.dtype(name), np.floating)
    ]


def _require_density(equation: Equation, data: Data) -> None:
    if names := _without_density(equation, data):
        raise FiducialError(
            f"Noise site {names[0]!r} has no continuous density, which conditioning needs when "
            "observations outnumber unknowns. Use a continuous NumPyro distribution, or reduce "
            "the data to one statistic for each unknown."
        )


def _check_censoring(equation: Equation) -> None:
    plan = closed_form(equation)
    if plan is None:
        separate = implicit.is_elementwise(equation)
    else:
        program = equation.program
        flagged = [site for site in plan.solved if program.parts["flags"][site].parts]  # type: ignore[union-attr]
        separate = not any(
            plan.solved[site][0] in program.reads("generated", other)
            for site in flagged
            for other in plan.solved
            if other != site
        )
    if not separate:
        raise FiducialError(
            f"Site(s) {equation.site_names} are censored or masked, but one noise value enters "
            "several observations. Censoring needs an equation that is elementwise in its noise."
        )
