"""Run a user's function once under NumPyro's handlers, and sort what it declares."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from numpyro_fiducial.distributions.standard import split, unwrap
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import is_traced
from numpyro_fiducial.primitives import Generated, generating

# NumPyro keeps one stack of handlers for all threads.
HANDLER_LOCK = threading.RLock()

Shape = tuple[int, ...]
CENSORED_LAWS = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


@dataclass
class Sites:
    """What one run of a model declares, as dicts by site name, in order.

    `inputs` holds the shape and type of each unknown and noise site. An observed
    `numpyro.sample` site is both a noise site and an observed site of the same name.
    """

    inputs: dict[str, jax.ShapeDtypeStruct] = field(default_factory=dict)
    constraint: dict[str, Any] = field(default_factory=dict)
    guess: dict[str, Any] = field(default_factory=dict)
    law: dict[str, Any] = field(default_factory=dict)
    noise: dict[str, Any] = field(default_factory=dict)
    generated: dict[str, Any] = field(default_factory=dict)
    observed: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, dict[str, Any]] = field(default_factory=dict)
    variable: dict[str, Any] = field(default_factory=dict)
    type_ii: dict[str, bool] = field(default_factory=dict)
    dims: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    declared_shapes: dict[str, Shape] = field(default_factory=dict)


def read_sites(
    run: Callable[[], Any], inputs: dict[str, Any], simulated: Collection[str] | None
) -> Sites:
    """Call `run` with `inputs` in place of the unknowns and the standard noise.

    Sites missing from `inputs` get placeholders. If `simulated` is not None, observed
    `numpyro.sample` sites are drawn like noise, and those it names count as observed.
    """
    standard_laws: dict[str, Any] = {}
    guesses: dict[str, Any] = {}

    def supply(site: dict[str, Any]) -> Any:
        name = site["name"]
        if site["type"] == "param":
            guesses[name] = _guess(site)
            return inputs.get(name, guesses[name])
        if site["type"] != "sample":
            return None
        law, _ = unwrap(site["fn"])
        if isinstance(law, Generated):
            return law.v if site["value"] is None else None
        if site["value"] is not None and (simulated is None or isinstance(law, dist.Unit)):
            return None
        shape = _drawn_shape(site)
        if name not in inputs:
            return jnp.ones(shape, _noise_type(law))
        # Inside `scan` the input holds every step, and NumPyro indexes it.
        if inputs[name].shape != shape or not _is_traced(law):
            return inputs[name]
        standard_laws[name], forward = split(_uncensored(law))
        return forward(inputs[name])

    token = generating.set(True)
    try:
        # `block` hides the run from whatever handlers the caller has open.
        with HANDLER_LOCK, handlers.block(), handlers.trace() as trace:  # noqa: SIM117
            with handlers.substitute(substitute_fn=supply):
                run()
    finally:
        generating.reset(token)

    sites = Sites()
    for name, site in trace.items():
        if site["type"] == "param":
            sites.constraint[name] = site["kwargs"].get("constraint", constraints.real)
            sites.guess[name] = guess = guesses.get(name, site["value"])
            sites.inputs[name] = jax.ShapeDtypeStruct(guess.shape, guess.dtype)
            sites.declared_shapes[name] = guess.shape
        elif site["type"] == "deterministic":
            sites.variable[name] = jnp.asarray(site["value"])
        elif site["type"] == "sample":
            _add_sample(sites, site, inputs.get(name), standard_laws.get(name), simulated)
        elif site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise FiducialError(f"Plate {name!r} subsamples the data. Remove `subsample_size`.")
        if site["type"] in ("param", "deterministic", "sample"):
            sites.dims[name] = _plate_names(site)
    return sites


def _add_sample(
    sites: Sites,
    site: dict[str, Any],
    given: Any,
    standard: Any,
    simulated: Collection[str] | None,
) -> None:
    name, (law, mask) = site["name"], unwrap(site["fn"])
    if isinstance(law, dist.Unit) or site.get("scale") is not None:
        raise FiducialError(
            f"Site {name!r} adds a factor or a weight to the density, which no data generating "
            "equation has. Remove `numpyro.factor` and `handlers.scale`."
        )
    value = jnp.asarray(site["value"])
    sites.declared_shapes[name] = site["fn"].shape()
    flags = {"kept": mask}
    if isinstance(law, Generated):
        sites.generated[name] = jnp.broadcast_to(law.v, site["fn"].shape())
        sites.type_ii[name] = law.type_ii
        flags.update(left=law.left_censored, right=law.right_censored)
        if site["is_observed"] and simulated is None:
            sites.observed[name] = value
    elif site["is_observed"] and simulated is None:
        value = _read_censoring(law, value, flags)
        law = _uncensored(law)
        _check_shape(name, law.shape(), value.shape, broadcast=True)
        if not isinstance(unwrap(site["fn"])[0], CENSORED_LAWS):
            _check_shape(name, site["fn"].shape(), value.shape, broadcast=True)
        sites.law[name], forward = split(law)
        sites.inputs[name] = jax.ShapeDtypeStruct(value.shape, _noise_type(law))
        sites.noise[name] = jnp.ones(value.shape) if given is None else given
        sites.generated[name], sites.observed[name] = forward(sites.noise[name]), value
    else:
        sites.law[name] = _uncensored(law) if standard is None else standard
        sites.inputs[name] = jax.ShapeDtypeStruct(value.shape, _noise_type(law))
        sites.noise[name] = value
        if simulated is not None and (site["is_observed"] or name in simulated):
            sites.generated[name] = value
    if name in sites.observed:
        shape = sites.observed[name].shape
        _check_shape(name, sites.generated[name].shape, shape, broadcast=False)
        sites.flags[name] = {
            key: _flag(name, key, flag, shape) for key, flag in flags.items() if flag is not None
        }


def _read_censoring(law: Any, value: Any, flags: dict[str, Any]) -> Any:
    """Turn NumPyro's censored distributions into flags, and intervals into their midpoints."""
    if isinstance(law, dist.IntervalCensoredDistribution):
        low, high = value[..., 0], value[..., 1]
        left, right = law.left_censored != 0, law.right_censored != 0
        flags.update(left=left, right=right)
        flags["half_width"] = jnp.where(left | right, 0.0, (high - low) / 2)
        return jnp.where(left, high, jnp.where(right, low, (low + high) / 2))
    if isinstance(law, CENSORED_LAWS):
        flags["left" if isinstance(law, dist.LeftCensoredDistribution) else "right"] = law.censored
    return value


def _uncensored(law: Any) -> Any:
    return unwrap(law.base_dist)[0] if isinstance(law, CENSORED_LAWS) else law


def _drawn_shape(site: dict[str, Any]) -> Shape:
    """The shape of one draw; observations may be more numerous than their law."""
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    if site["value"] is None:
        return shape
    if isinstance(unwrap(site["fn"])[0], dist.IntervalCensoredDistribution):
        return jnp.shape(site["value"])[:-1]
    try:
        return jnp.broadcast_shapes(shape, jnp.shape(site["value"]))
    except ValueError:
        return shape


def _check_shape(name: str, shape: Shape, data: Shape, *, broadcast: bool) -> None:
    pairs = zip(shape[::-1], data[::-1], strict=False)
    if shape == data or (
        broadcast and len(shape) <= len(data) and all(a in (1, b) for a, b in pairs)
    ):
        return
    remedy = "Check the lengths of the arguments, and that no column (n, 1) meets a row (n,)."
    if not shape:
        remedy = "Each observation needs its own noise: draw it inside `numpyro.plate`."
    raise FiducialError(
        f"Site {name!r} generates values of shape {shape}, but its data have shape {data}. {remedy}"
    )


def _flag(name: str, key: str, flag: Any, shape: Shape) -> Any:
    if key == "kept" and 0 < jnp.ndim(flag) < len(shape) and flag.shape == shape[: flag.ndim]:
        flag = flag.reshape(flag.shape + (1,) * (len(shape) - flag.ndim))
    try:
        return jnp.broadcast_to(flag, shape)
    except ValueError:
        raise FiducialError(
            f"A mask of site {name!r} has shape {jnp.shape(flag)}, but the data have shape "
            f"{shape}. Give one flag for each observation."
        ) from None


def _guess(site: dict[str, Any]) -> Any:
    if not site["args"] or site["args"][0] is None or callable(site["args"][0]):
        raise FiducialError(
            f"Unknown {site['name']!r} has no initial value. Give `numpyro.param` a number or "
            "an array, which sets the unknown's shape."
        )
    guess = jnp.asarray(site["args"][0])
    return guess.astype(complex if jnp.iscomplexobj(guess) else float)


def _noise_type(law: Any) -> Any:
    return jnp.result_type(int if getattr(law.support, "is_discrete", False) else float)


def _is_traced(law: Any) -> bool:
    # A Student law's degrees of freedom are always traced, and splitting leaves them in place.
    parts = (law.loc, law.scale) if type(law) is dist.StudentT else law
    return is_traced(parts)


def _plate_names(site: dict[str, Any]) -> tuple[str | None, ...]:
    shape = jnp.shape(site["value"])
    event_dim = site["fn"].event_dim if site["type"] == "sample" else 0
    names: list[str | None] = [None] * len(shape)
    for frame in site.get("cond_indep_stack", ()):
        axis = len(shape) - event_dim + frame.dim
        if axis >= 0 and shape[axis] == frame.size:
            names[axis] = frame.name
    if event_dim and site["is_observed"]:
        # An interval's two ends are read as one value.
        paired = isinstance(unwrap(site["fn"])[0], dist.IntervalCensoredDistribution)
        return tuple(names[:-1] if paired else names)
    return tuple(names)
