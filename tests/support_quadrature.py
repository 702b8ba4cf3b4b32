"""A generalized fiducial by numerical integration, from SciPy's CDFs alone."""

import numpy as np
from scipy import special, stats

from tests.support import assert_quantiles, draws

PROBABILITIES = (0.025, 0.25, 0.75, 0.975)


def integrate(cloud, law_at, y, left=False, right=False, half_width=0.0):
    """Points in the coordinates of `cloud`, which only places them, and their fiducial weights.

    `law_at(*coordinates)` gives a frozen SciPy law, from columns of shape (points, 1).
    """
    cloud = np.column_stack([np.ravel(column) for column in cloud])
    size, y = cloud.shape[1], np.asarray(y, float)
    standard = stats.t(4).ppf(stats.qmc.Sobol(size, seed=0).random_base2(14))
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(cloud.T)))
    z = np.median(cloud, axis=0) + 1.2 * standard @ factor.T
    left, right = (np.broadcast_to(flag, y.shape) for flag in (left, right))

    def at(z):
        return law_at(*z.T[:, :, None])

    with np.errstate(all="ignore"):
        law = at(z)
        density = terms = law.pdf(y)
        if np.any(half_width):
            terms = law.cdf(y + half_width) - law.cdf(y - half_width)
        if left.any() or right.any():
            terms = np.where(left, law.cdf(y), np.where(right, law.sf(y), terms))
        slopes = [(at(z + h).cdf(y) - at(z - h).cdf(y)) / density for h in 1e-5 * factor.T]
        design = np.stack(slopes, axis=-1)[:, ~(left | right)]
        log_weights = np.log(terms).sum(axis=1) - stats.t(4).logpdf(standard).sum(axis=1)
        log_weights += np.linalg.slogdet(design.mT @ design)[1] / 2
    return z.T, special.softmax(np.where(np.isfinite(log_weights), log_weights, -np.inf))


def assert_weighted(values, points, weights):
    """Draws of shape (chain, draw) have the quantiles of weighted points."""
    quantiles = np.quantile(points, PROBABILITIES, weights=weights, method="inverted_cdf")
    assert_quantiles(values, dict(zip(PROBABILITIES, quantiles, strict=True)))


def assert_fiducial(result, law_at, y, real=(), positive=(), **censoring):
    """The scalar unknowns follow the fiducial of `law_at(*real, *positive)`."""
    cloud = [draws(result, name) for name in real] + [np.log(draws(result, n)) for n in positive]

    def in_logs(*z):
        return law_at(*z[: len(real)], *np.exp(z[len(real) :]))

    points, weights = integrate(cloud, in_logs, y, **censoring)
    for values, column in zip(cloud, points, strict=True):
        assert_weighted(values, column, weights)
