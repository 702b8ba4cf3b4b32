"""Factorisations that take one matrix at a time, even under `vmap`.

On a CPU, a batched LAPACK call hands its parts to XLA's thread pool and blocks a thread of that
same pool until they finish. Two such calls at once on two cores wait for each other for ever.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    """The inverse of each square matrix in the last two axes."""
    return jnp.vectorize(sequential_vmap(jnp.linalg.inv), signature="(n,n)->(n,n)")(matrix)


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = inverse(primals[0])
    return result, -result @ tangents[0] @ result


@jax.custom_jvp
def slogdet(matrix: Array) -> tuple[Array, Array]:
    """The sign and the log magnitude of each determinant."""
    one = sequential_vmap(lambda square: tuple(jnp.linalg.slogdet(square)))
    return jnp.vectorize(one, signature="(n,n)->(),()")(matrix)


@slogdet.defjvp
def _slogdet_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    sign, logarithm = slogdet(primals[0])
    change = (inverse(primals[0]).mT * tangents[0]).sum(axis=(-2, -1))
    return (sign, logarithm), (jnp.zeros_like(sign), change)


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor of one symmetric matrix."""
    return sequential_vmap(jnp.linalg.cholesky)(matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(primals[0])
    whiten = inverse(factor)
    change = whiten @ (tangents[0] + tangents[0].T) @ whiten.T / 2
    return factor, factor @ (jnp.tril(change) - jnp.diag(jnp.diag(change)) / 2)


@jax.custom_jvp
def log_volume(columns: Array) -> Array:
    """log sqrt(det AᵀA) of one tall matrix A, by QR."""
    triangle = sequential_vmap(functools.partial(jnp.linalg.qr, mode="r"))(columns)
    return jnp.log(jnp.abs(jnp.diagonal(triangle))).sum()


@log_volume.defjvp
def _log_volume_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Only NUTS differentiates this, at one point at a time.
    basis, triangle = jnp.linalg.qr(primals[0])
    dual = jax.scipy.linalg.solve_triangular(triangle, basis.T).T
    return jnp.log(jnp.abs(jnp.diagonal(triangle))).sum(), (dual * tangents[0]).sum()
