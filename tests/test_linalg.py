"""The one-at-a-time factorisations agree with JAX's own, derivatives included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_fiducial.numerics import linalg

PAIRS = {
    "inverse": (linalg.inverse, jnp.linalg.inv),
    "slogdet": (lambda a: linalg.slogdet(a)[1], lambda a: jnp.linalg.slogdet(a)[1]),
    "cholesky": (lambda a: linalg.cholesky(a @ a.T), lambda a: jnp.linalg.cholesky(a @ a.T)),
    "volume": (
        lambda a: linalg.log_volume(a[:, :2]),
        lambda a: jnp.linalg.slogdet(a[:, :2].T @ a[:, :2])[1] / 2,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_derivatives(name):
    matrices = np.random.default_rng(0).normal(size=(5, 3, 3))
    with jax.enable_x64(True):
        for transform in (lambda f: f, jax.jacrev, jax.hessian):
            ours, theirs = (jax.jit(jax.vmap(transform(f)))(matrices) for f in PAIRS[name])
            np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)
