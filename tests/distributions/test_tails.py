"""Log tails against SciPy and mpmath, and their derivatives against NumPyro's densities."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints, transforms
from scipy import integrate, special, stats

from numpyro_fiducial.distributions.extremes import GEV, GeneralizedPareto
from numpyro_fiducial.distributions.tails import from_logit, log_cdf, log_sf, log_tails, logit
from numpyro_fiducial.errors import FiducialError


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


class Rayleigh(dist.Distribution):
    support = constraints.positive

    def __init__(self, scale):
        self.scale = scale
        super().__init__()

    def log_prob(self, value):
        return jnp.log(value / self.scale**2) - (value / self.scale) ** 2 / 2

    def cdf(self, value):
        return -jnp.expm1(-((value / self.scale) ** 2) / 2)


def transformed(base, *chain):
    return dist.TransformedDistribution(base, list(chain), validate_args=False)


def choice(p):
    return dist.Categorical(probs=jnp.stack([p, 1 - p]))


# A constructor, its arguments, and the same law in SciPy.
WITH_SCIPY = {
    "normal": (dist.Normal, (1.0, 2.0), stats.norm(1, 2)),
    "cauchy": (dist.Cauchy, (1.0, 2.0), stats.cauchy(1, 2)),
    "laplace": (dist.Laplace, (1.0, 2.0), stats.laplace(1, 2)),
    "logistic": (dist.Logistic, (1.0, 2.0), stats.logistic(1, 2)),
    "soft_laplace": (dist.SoftLaplace, (1.0, 2.0), stats.hypsecant(1, 2)),
    "gumbel": (dist.Gumbel, (1.0, 2.0), stats.gumbel_r(1, 2)),
    "student": (dist.StudentT, (4.0, 1.0, 2.0), stats.t(4, 1, 2)),
    "levy": (dist.Levy, (1.0, 2.0), stats.levy(1, 2)),
    "uniform": (dist.Uniform, (-1.0, 3.0), stats.uniform(-1, 4)),
    "log_uniform": (dist.LogUniform, (1.0, 3.0), stats.loguniform(1, 3)),
    "exponential": (dist.Exponential, (2.0,), stats.expon(scale=0.5)),
    "half_normal": (dist.HalfNormal, (2.0,), stats.halfnorm(scale=2)),
    "half_cauchy": (dist.HalfCauchy, (2.0,), stats.halfcauchy(scale=2)),
    "chi2": (dist.Chi2, (3.0,), stats.chi2(3)),
    "inverse_gamma": (dist.InverseGamma, (3.0, 2.0), stats.invgamma(3, scale=2)),
    "beta": (dist.BetaProportion, (0.4, 5.0), stats.beta(2, 3)),
    "weibull": (dist.Weibull, (2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "lognormal": (dist.LogNormal, (0.0, 2.0), stats.lognorm(2)),
    "pareto": (dist.Pareto, (2.0, 3.0), stats.pareto(3, scale=2)),
    "power_law": (dist.LowerTruncatedPowerLaw, (-4.0, 2.0), stats.pareto(3, scale=2)),
    "bounded_power": (dist.DoublyTruncatedPowerLaw, (-1.0, 1.0, 3.0), stats.loguniform(1, 3)),
    "gompertz": (dist.Gompertz, (0.5, 2.0), stats.gompertz(0.5, scale=0.5)),
    "dagum": (dist.Dagum, (0.7, 3.0, 2.0), stats.burr(3, 0.7, scale=2)),
    "skew_laplace": (dist.AsymmetricLaplace, (1.0, 2.0, 0.6), stats.laplace_asymmetric(0.6, 1, 2)),
    "gev": (GEV, (1.0, 2.0, -0.2), stats.genextreme(0.2, 1, 2)),
    "gpd": (GeneralizedPareto, (1.0, 2.0, 0.3), stats.genpareto(0.3, 1, 2)),
    "folded": (lambda m: dist.FoldedDistribution(dist.Normal(m)), (1.5,), stats.foldnorm(1.5)),
    "far_truncated": (
        lambda low: dist.TruncatedNormal(low=low),
        (9.0,),
        stats.truncnorm(9, np.inf),
    ),
    "decreasing": (
        lambda b: transformed(dist.Exponential(), transforms.AffineTransform(1.0, b)),
        (-2.0,),
        stats.weibull_max(1, 1, 2),
    ),
    "own_cdf": (Rayleigh, (2.0,), stats.rayleigh(scale=2)),
}
# These are checked by integrating NumPyro's density.
BY_QUADRATURE = {
    "kumaraswamy": (dist.Kumaraswamy, (2.0, 3.0), (0, 1)),
    "quantile_laplace": (dist.AsymmetricLaplaceQuantile, (1.0, 2.0, 0.3), (-200, 200)),
    "relaxed_bernoulli": (dist.RelaxedBernoulliLogits, (2.0, 0.5), (0, 1)),
    "von_mises": (dist.VonMises, (2.0, 3.0), (-np.pi, np.pi)),
    "polya_gamma": (dist.TruncatedPolyaGamma, (), (1e-3, 2.5)),
    "two_sided": (lambda a, b: dist.TruncatedCauchy(low=a, high=b), (-1.0, 4.0), (-1, 4)),
    "truncated_gamma": (lambda a, b: dist.TruncatedGamma(a, high=b), (2.0, 3.0), (0, 3)),
    "softplus": (
        lambda m: transformed(dist.Normal(m), transforms.SoftplusTransform()),
        (1.0,),
        (0, 20),
    ),
    "same_family": (
        lambda p, m: dist.MixtureSameFamily(choice(p), dist.Normal(jnp.stack([m, -m]))),
        (0.3, 3.0),
        (-20, 20),
    ),
    "general_mixture": (
        lambda p: dist.MixtureGeneral(choice(p), [dist.Exponential(), dist.Weibull(3.0, 2.0)]),
        (0.3,),
        (0, 60),
    ),
}
LOGITS = np.array([-9.0, -2.0, -0.3, 0.4, 3.0, 9.0])


def read(make, parameters):
    """The quantiles at LOGITS, and the tails there and at both infinities, in one compilation."""

    def run(parameters):
        law = make(*parameters)
        x = from_logit(law, LOGITS)
        return x, *log_tails(law, jnp.append(x, np.array([-np.inf, np.inf])))

    x, lower, upper = map(np.asarray, jax.jit(run)(parameters))
    assert_array_equal([lower[-2:], upper[-2:]], [[-np.inf, 0], [0, -np.inf]])
    assert_allclose(lower[:-2] - upper[:-2], LOGITS, rtol=1e-9)
    return x, lower[:-2], upper[:-2]


@pytest.mark.parametrize("name", WITH_SCIPY)
def test_tails_and_quantiles_match_scipy(name):
    make, parameters, reference = WITH_SCIPY[name]
    x, lower, upper = read(make, parameters)
    assert_allclose(lower, reference.logcdf(x), rtol=1e-8)
    assert_allclose(upper, reference.logsf(x), rtol=1e-8)


@pytest.mark.parametrize("name", BY_QUADRATURE)
def test_tails_integrate_the_density(name):
    make, parameters, (low, high) = BY_QUADRATURE[name]
    x, lower, _ = read(make, parameters)
    density = jax.jit(lambda x: jnp.exp(make(*parameters).log_prob(x)))
    edges = [low, *x, high]
    masses = [integrate.quad(density, *edges[i : i + 2], epsabs=1e-12)[0] for i in range(7)]
    assert_allclose(np.exp(lower), np.cumsum(masses)[:-1] / np.sum(masses), rtol=1e-6)


def exact_gamma(a, x):
    return [mpmath.gammainc(a, *ends, regularized=True) for ends in ((0, x), (x, mpmath.inf))]


def exact_beta(a, b, x):
    return [mpmath.betainc(*s, 0, y, regularized=True) for s, y in (((a, b), x), ((b, a), 1 - x))]


def exact_student(df, t):
    between = t * mpmath.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df)
    between /= mpmath.sqrt(df) * mpmath.beta(df / 2, 0.5)
    return [0.5 + between, 0.5 - between]


# Whole-number shapes end a continued fraction early; the centre and a + 1 are where routes meet.
SHAPED = {
    "gamma": (dist.Gamma, exact_gamma, [(1, 2), (3, 4.1), (0.05, 1.1), (200, 199), (2, 900)]),
    "beta": (dist.Beta, exact_beta, [(1, 1, 0.5), (2, 3, 0.4), (0.1, 40, 0.03), (60, 9, 1e-6)]),
    "student": (dist.StudentT, exact_student, [(4, 0), (1, 1), (300, -1.8), (2.5, 1e6)]),
}


@pytest.mark.parametrize("name", SHAPED)
def test_second_derivatives_in_the_shapes_match_mpmath(name):
    make, exact, points = SHAPED[name]
    hessian = jax.jacrev(jax.grad(lambda p: logit(make(*p[:-1]), p[-1])))
    results = jax.jit(jax.vmap(hessian))(np.array(points, float))

    def exact_logit(*point):
        lower, upper = exact(*point)
        return mpmath.log(lower / upper)

    with mpmath.workdps(40):
        for point, result in zip(points, results, strict=True):
            unit = np.eye(len(point), dtype=int)
            expected = [
                [float(mpmath.diff(exact_logit, point, (i + j).tolist(), h=1e-14)) for j in unit]
                for i in unit
            ]
            assert_allclose(result, expected, rtol=1e-7, atol=1e-11)


def test_incomplete_functions_hold_over_many_orders_of_shape():
    shapes = np.array([0.02, 0.5, 1, 3.3, 12, 150, 4e3, 1e5])
    p = np.array([1e-5, 0.01, 0.2, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97, 0.999])
    a, b = shapes[:, None, None], shapes[:, None]
    x = np.clip(special.betaincinv(a, b, p), 1e-300, 1 - 1e-9)
    lower, upper = jax.jit(lambda: log_tails(dist.Beta(a, b), x))()
    assert_allclose(np.exp(lower), special.betainc(a, b, x), rtol=1e-9)
    assert_allclose(np.exp(upper), special.betaincc(a, b, x), rtol=1e-9)
    x = special.gammaincinv(b, p)
    assert_allclose(jax.jit(lambda: logit(dist.Gamma(b), x))(), special.logit(p) + 0 * b, atol=1e-9)


@pytest.mark.parametrize(
    ("law", "x", "expected"),
    [
        (lambda: dist.Normal(), -300.0, special.log_ndtr(-300.0)),
        (lambda: dist.Gumbel(), 2000.0, 2000.0),
        (lambda: dist.Weibull(1.0, 4.0), 1e-100, 4 * np.log(1e-100)),
        (lambda: dist.Gamma(2.0), 5000.0, 5000 - np.log(5001)),
        (lambda: dist.StudentT(2.0), 1e100, np.log(2e200)),
        (lambda: dist.HalfNormal(), 1e-200, np.log(1e-200 * np.sqrt(2 / np.pi))),
        (lambda: dist.FoldedDistribution(dist.Normal(1.0)), 1e-30, np.log(2e-30 * 0.24197072452)),
    ],
)
def test_far_tails_are_accurate_both_ways(law, x, expected):
    results = jax.jit(lambda x, w: (logit(law(), x), from_logit(law(), w)))(x, expected)
    assert_allclose(results, [expected, x], rtol=1e-9)


@pytest.mark.parametrize("name", ["normal", "laplace", "student", "weibull", "uniform", "gev"])
def test_slopes_are_right_at_the_centre_and_zero_outside_in_float32(name):
    make, parameters, reference = WITH_SCIPY[name]
    x = [-np.inf, -3.0, 1.0, 2.5, 12.0, np.inf]
    with jax.enable_x64(False):
        gradient = jax.grad(lambda p, x: jnp.exp(log_cdf(make(*p), x)), (0, 1))
        in_parameters, in_x = jax.jit(jax.vmap(gradient, (None, 0)))(parameters, np.array(x))
    assert in_x.dtype == np.float32
    assert np.isfinite(in_parameters).all()
    assert_allclose(in_x, [0, *reference.pdf(x[1:-1]), 0], rtol=1e-4)


def test_quantile_differentiates_in_the_shape():
    slope = jax.jit(jax.grad(lambda a: from_logit(dist.Gamma(a), 1.0)))(3.0)
    below, above = special.gammaincinv([3 - 1e-5, 3 + 1e-5], special.expit(1.0))
    assert_allclose(slope, (above - below) / 2e-5, rtol=1e-8)


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda p: dist.Binomial(7, p), lambda p: stats.binom(7, p)),
        (dist.Bernoulli, stats.bernoulli),
        (lambda p: dist.Poisson(5 * p), lambda p: stats.poisson(5 * p)),
    ],
)
def test_counts_match_scipy(make, reference):
    k, p = np.array([-1, 0, 1, 2.5, 6, 7, 30]), np.array([[0.0], [0.3], [1.0]])
    run = jax.jit(lambda p: jax.jvp(lambda p: log_tails(make(p), k), (p,), (jnp.ones_like(p),)))
    (lower, upper), (slope, _) = run(p)
    assert_allclose(np.exp(lower), reference(p).cdf(k), rtol=1e-12)
    assert_allclose(np.exp(upper), reference(p).sf(k), rtol=1e-12)
    expected = (reference(0.3 + 1e-6).cdf(k) - reference(0.3 - 1e-6).cdf(k)) / 2e-6
    assert_allclose(np.exp(lower[1]) * slope[1], expected, atol=1e-8)
    assert np.isfinite(slope).all()


def test_wrappers_and_integers_change_nothing():
    law = dist.Exponential(2).expand([3]).mask(np.array([True, False, True])).to_event(1)
    assert_allclose(jax.jit(lambda: log_sf(law, [1, 2, 3]))(), [-2, -4, -6])


class Sharpened(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(2 * value) + np.log(2)


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (Sharpened, "Sharpened has no continuous CDF.*`cdf` method"),
        (lambda: dist.Geometric(0.5), "GeometricProbs is discrete"),
        (lambda: dist.Dirichlet(np.ones(3)), "Dirichlet is multivariate"),
        (lambda: dist.MultivariateNormal(0.0, np.eye(2)), "MultivariateNormal is multivariate"),
        (lambda: dist.HurdleGamma(0.5, 1.0, 1.0), "HurdleGamma"),
        (lambda: transformed(dist.Normal(), transforms.PowerTransform(2.0)), "positive values"),
        (lambda: dist.FoldedDistribution(dist.LogNormal()), "wrong density"),
    ],
)
def test_a_law_without_a_usable_cdf_is_refused(law, message):
    with pytest.raises(FiducialError, match=message):
        jax.eval_shape(lambda: logit(law(), 0.5))
