"""Other ways to write a model, turned into data generating functions."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.primitives import Messenger
from numpyro.util import identity

from numpyro_fiducial.distributions.standard import unwrap
from numpyro_fiducial.equation.graph import Graph, take_apart
from numpyro_fiducial.equation.sites import HANDLER_LOCK
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import clean
from numpyro_fiducial.primitives import Generated, observe


def from_function(
    generate: Callable[..., Any], params: Mapping[str, Any], noise: Any
) -> Callable[..., Any]:
    """The model `y = generate(params, u, *args)`, whose data are passed as `y=`."""
    if not callable(generate):
        raise FiducialError(f"`generate` must be a function, but is {generate!r:.60}.")
    if not isinstance(params, Mapping) or not params:
        raise FiducialError(
            "`params` must map each unknown's name to a first guess, or to `(guess, constraint)`, "
            f"but is {params!r:.60}."
        )
    if isinstance(noise, type) or not callable(noise):
        raise FiducialError(
            "`noise` must be a distribution, such as `dist.Normal()`, or a function of a key, "
            f"but is {noise!r:.60}."
        )
    unknowns = {}
    for name, entry in params.items():
        paired = isinstance(entry, tuple | list) and len(entry) == 2
        paired = paired and isinstance(entry[1], constraints.Constraint)
        guess, constraint = entry if paired else (entry, constraints.real)
        unknowns[name] = clean(f"params[{name!r}]", guess), constraint
    return PlainFunction(generate, unknowns, noise)


class PlainFunction:
    """A plain JAX function as a model with one noise site, `u`, and one observed site, `y`."""

    def __init__(
        self, generate: Callable[..., Any], unknowns: dict[str, tuple[Any, Any]], noise: Any
    ) -> None:
        self.generate, self.unknowns, self.noise = generate, unknowns, noise

    def __call__(self, *args: Any, y: Any = None, **kwargs: Any) -> Array:
        params = {
            name: numpyro.param(name, jnp.array(guess, copy=True), constraint=constraint)
            for name, (guess, constraint) in self.unknowns.items()
        }

        def generate(u: Any) -> Array:
            return jnp.asarray(self.generate(params, u, *args, **kwargs))

        site = "u" if "u" not in params else "noise"
        if not isinstance(self.noise, Distribution):
            law = Sampled(self.noise)
            return observe("y", generate(law.unravel(numpyro.sample(site, law))), obs=y)
        law = self.noise
        if not law.shape():
            # A scalar law stands for independent noise, one value for each observation.
            law = law.expand(jax.eval_shape(generate, 1.0).shape if y is None else jnp.shape(y))
        return observe("y", generate(numpyro.sample(site, law)), obs=y)


class Sampled(Distribution):
    """Noise that is known only through a function of a key. Several arrays become one vector."""

    pytree_aux_fields = ("draw",)

    def __init__(self, draw: Callable[[Array], Any]) -> None:
        self.draw = draw
        shape = jax.eval_shape(lambda: self.sample(jax.random.key(0))).shape
        super().__init__(event_shape=shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        if sample_shape:
            keys = jax.random.split(key, sample_shape[0])
            return jax.vmap(lambda key: self.sample(key, sample_shape[1:]))(keys)
        value = self._floats(key)
        return value if isinstance(value, Array) else ravel_pytree(value)[0]

    def unravel(self, value: Array) -> Any:
        """A value of this law, arranged as the function returns it."""
        shapes = jax.eval_shape(lambda: self._floats(jax.random.key(0)))
        if isinstance(shapes, jax.ShapeDtypeStruct):
            return value
        return ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))[1](value)

    def _floats(self, key: Array) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), self.draw(key))


def from_bayesian(fn: Callable[..., Any], keep: Collection[str] = ()) -> Callable[..., Any]:
    """`fn` with an unknown in place of each prior, but for random effects and those in `keep`."""
    if not callable(fn):
        raise FiducialError(f"`fn` must be a NumPyro model, but is {fn!r:.60}.")
    return WithoutPriors(fn, (keep,) if isinstance(keep, str) else tuple(keep))


class WithoutPriors:
    """A Bayesian model whose priors are declared as unknowns."""

    def __init__(self, fn: Callable[..., Any], keep: tuple[str, ...]) -> None:
        self.fn, self.keep = fn, keep
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.fn, *args, **kwargs)
        dependent = _latent_sites(run)
        if strangers := [name for name in self.keep if name not in dependent]:
            raise FiducialError(
                f"`keep` names {strangers}, but the model's unobserved sites are "
                f"{list(dependent)}. Correct the names."
            )
        with _DropPriors({n for n in dependent if not dependent[n] and n not in self.keep}):
            return run()

    def unidentified(self, cause: str) -> FiducialError:
        """The error for a model whose unknowns the data do not determine."""
        return FiducialError(
            "Without its priors the model's unknowns are not identified. If a site holds "
            "standardised random effects, as in a non-centred model, name it in `keep=` so "
            f"that it stays noise. {cause}"
        )


def _latent_sites(run: Callable[[], Any]) -> dict[str, bool]:
    """For each unobserved site, whether its law depends on a parameter or on another site."""
    spans: dict[str, slice] = {}

    def laws(marker: Array) -> list[Any]:
        def mark(site: dict[str, Any]) -> Any:
            if site["type"] == "param" and site["args"] and site["args"][0] is not None:
                return marker * jnp.asarray(site["args"][0], float)
            if site["type"] != "sample" or site["value"] is not None:
                return None
            discrete = getattr(site["fn"].support, "is_discrete", False)
            shape = site["fn"].shape(site["kwargs"]["sample_shape"])
            return jnp.full(shape, marker).astype(int if discrete else float)

        with HANDLER_LOCK, handlers.block():
            trace = handlers.trace(handlers.substitute(run, substitute_fn=mark)).get_trace()
        outputs: list[Any] = []
        for name, site in trace.items():
            if _is_latent(site):
                start = len(outputs)
                take_apart(site["fn"], outputs)
                spans[name] = slice(start, len(outputs))
        return outputs

    graph = Graph(jax.make_jaxpr(laws)(1.0))
    return {name: graph.inputs[-1] in graph.sources(graph.outputs[s]) for name, s in spans.items()}


def _is_latent(site: dict[str, Any]) -> bool:
    if site["type"] != "sample" or site["is_observed"]:
        return False
    return not isinstance(unwrap(site["fn"])[0], Generated)


class _DropPriors(Messenger):
    """Turn the named sample sites into parameters."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["name"] not in self.names:
            return
        prior = msg["fn"]
        if prior.support.is_discrete or msg["value"] is not None:
            cause = "is discrete" if prior.support.is_discrete else "is drawn inside `scan`"
            raise FiducialError(
                f"Site {msg['name']!r} {cause}, so it cannot become an unknown. If it is noise, "
                "name it in `keep=`."
            )
        frames = [f._replace(dim=f.dim - prior.event_dim) for f in msg["cond_indep_stack"]]
        msg.update(
            type="param",
            fn=identity,
            args=(_first_guess(prior, prior.shape(msg["kwargs"]["sample_shape"])),),
            kwargs={"constraint": prior.support},
            cond_indep_stack=frames,
        )


def _first_guess(prior: Distribution, shape: tuple[int, ...]) -> Array:
    """The prior's mean where it has one, and otherwise the middle of its support."""
    transform = biject_to(prior.support)
    try:
        free = transform.inv(jnp.broadcast_to(jnp.asarray(prior.mean, float), shape))
    except NotImplementedError:
        free = jnp.zeros(transform.inverse_shape(shape))
    return transform(jnp.where(jnp.isfinite(free), free, 0.0))
