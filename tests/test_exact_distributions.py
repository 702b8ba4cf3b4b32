"""Correlation, BehrensFisher, TruncatedPareto and Law against independent routes."""

import jax
import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

from numpyro_fiducial.distributions import BehrensFisher, Correlation, Law, TruncatedPareto
from numpyro_fiducial.errors import FiducialError
from tests.support import ORACLES, assert_quantiles


def oracles(prefix, having):
    return [
        pytest.param(case["inputs"], case["values"], id=name)
        for name, case in ORACLES.items()
        if name.startswith(prefix) and having in case["inputs"]
    ]


def split(quantiles):
    return [float(p) for p in quantiles], list(quantiles.values())


@pytest.mark.parametrize(("inputs", "values"), oracles("correlation/", "r"))
def test_correlation_matches_reference(inputs, values):
    law = Correlation(inputs["r"], inputs["n"])
    levels, expected = split(values["quantiles"])
    np.testing.assert_allclose(law.icdf(levels), expected, atol=1e-9, rtol=0)
    z = split(values["atanh_quantiles"])[1]
    np.testing.assert_allclose(np.arctanh(law.icdf(levels)), z, atol=1e-8, rtol=0)
    np.testing.assert_allclose(law.cdf(inputs["rho_points"]), values["cdf"], atol=1e-9, rtol=0)
    np.testing.assert_allclose(np.exp(law.log_prob(inputs["rho_points"])), values["pdf"], rtol=1e-8)
    grid = np.arctanh(inputs["r"]) + np.linspace(-25, 25, 801) / inputs["n"] ** 0.5
    mass = np.exp(law.log_prob(np.tanh(grid))) / np.cosh(grid) ** 2 * (grid[1] - grid[0])
    assert mass @ np.tanh(grid) == pytest.approx(values["mean"], abs=1e-7)
    assert mass @ grid == pytest.approx(values["atanh_mean"], abs=1e-6)


@pytest.mark.parametrize("n", [3, 4, 10])
@pytest.mark.parametrize(("r", "rho"), [(0.6, -0.3), (0.98, 0.9), (-0.9, 0.95)])
def test_correlation_density_is_raos(n, r, rho):
    def kernel(product):
        angle = mpmath.acos(-product)
        return (angle - mpmath.sin(2 * angle) / 2) / mpmath.sin(angle) ** 3

    df = n - 1
    with mpmath.workdps(40):
        derivative = float(mpmath.diff(kernel, mpmath.mpf(r) * rho, df - 2))
    factor = (1 - r**2) ** ((df - 1) / 2) * (1 - rho**2) ** ((df - 2) / 2)
    rao = factor * derivative / (np.pi * float(mpmath.factorial(df - 2)))
    assert np.exp(Correlation(r, n).log_prob(rho)) == pytest.approx(rao, rel=1e-10)


@pytest.mark.parametrize(("r", "n"), [(0.5, 3), (0.9999, 3), (0.9, 30), (0.5, 1000), (0.01, 10**6)])
def test_correlation_tail_at_zero_is_students(r, n):
    expected = stats.t.sf(r * np.sqrt((n - 2) / (1 - r**2)), n - 2)
    assert Correlation(r, n).cdf(0.0) == pytest.approx(expected, rel=1e-8, abs=0)
    assert Correlation(-r, n).sf(0.0) == pytest.approx(expected, rel=1e-8, abs=0)


@pytest.mark.parametrize(("inputs", "values"), oracles("behrens_fisher/", "points"))
def test_behrens_fisher_matches_reference(inputs, values):
    law = BehrensFisher(*(inputs[name] for name in ("se1", "se2", "df1", "df2")))
    levels, expected = split(values["quantiles"])
    np.testing.assert_allclose(law.icdf(levels), expected, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(np.exp(law.log_prob(inputs["points"])), values["pdf"], rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-150, 1.0, 1e150])
def test_behrens_fisher_far_tails_on_one_degree_of_freedom(unit):
    law, cauchy = BehrensFisher(unit, 2 * unit, 1, 1), stats.cauchy(scale=3 * unit)
    tails = np.array([1e-60, 1e-12, 0.3])
    np.testing.assert_allclose(law.icdf(tails), cauchy.ppf(tails), rtol=1e-9)
    np.testing.assert_allclose(law.sf(cauchy.isf(tails)), tails, rtol=1e-9)


@pytest.mark.parametrize(
    "shape", [(1, 0.3, 0.5, 0.5), (1, 2, 0.5, 1e6), (1, 1e-3, 40, 3), (1, 1, 1e5, 1e5)]
)
@pytest.mark.parametrize("point", [-0.7, -12.0])
def test_behrens_fisher_is_the_convolution(shape, point):
    se1, se2, df1, df2 = shape

    def integrand(s):
        t = np.sinh(s)
        return stats.t.pdf(t, df2) * np.cosh(s) * stats.t.cdf((point - se2 * t) / se1, df1)

    grid = np.linspace(-60, 60, 120_001)
    expected = integrate.trapezoid(integrand(grid), grid)
    assert BehrensFisher(*shape).cdf(point) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(("inputs", "values"), oracles("scaled_uniform/", "y_min"))
def test_truncated_pareto_matches_reference(inputs, values):
    k = inputs["k"]
    law = TruncatedPareto(inputs["n"], inputs["y_max"] / (1 + k), inputs["y_min"] / (1 - k))
    levels, expected = split(values["quantiles"])
    np.testing.assert_allclose(law.icdf(levels), expected, rtol=1e-9)
    assert law.mean == pytest.approx(values["actions"]["loss7"], rel=1e-9)
    assert law.moment(-1) / law.moment(-2) == pytest.approx(values["actions"]["loss13"], rel=1e-9)


def test_truncated_pareto_is_scipys():
    law, peer = TruncatedPareto(1, 2.0, 7.0), stats.truncpareto(1, 3.5, scale=2.0)
    points = [1.0, 2.5, 6.9, 8.0]
    np.testing.assert_allclose(law.log_prob(points), peer.logpdf(points))
    np.testing.assert_allclose(law.cdf(points), peer.cdf(points))
    np.testing.assert_allclose(law.sf(points), peer.sf(points))
    assert law.mean == pytest.approx(peer.mean())


@pytest.mark.parametrize(
    "law", [Correlation(0.7, 5), BehrensFisher(1.0, 2.0, 3, 8), TruncatedPareto(5, 1.7, 2.8)]
)
def test_sampling_and_tracing_agree_with_the_host(law):
    levels = np.array([0.005, 0.25, 0.5, 0.9, 0.995])
    points = law.icdf(levels)
    assert isinstance(points, np.ndarray) and points.dtype == np.float64

    @jax.jit
    def traced(law, levels, points):
        slope = jax.grad(lambda x: law.cdf(x).sum())(points)
        return law.sample(jax.random.key(0), (4, 5000)), law.icdf(levels), slope

    with jax.enable_x64(True):
        sample, quantiles, slope = map(np.asarray, traced(law, levels.copy(), points.copy()))
    assert_quantiles(sample, dict(zip(levels, points, strict=True)))
    np.testing.assert_allclose(quantiles, points, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(slope, np.exp(law.log_prob(points)), rtol=1e-7)
    np.testing.assert_allclose(jax.jit(law.log_prob)(points), law.log_prob(points), atol=1e-4)
    np.testing.assert_array_equal(law.cdf([-np.inf, np.inf]), [0, 1])
    np.testing.assert_allclose(law.cdf(law.icdf([0, 1])), [0, 1], atol=1e-14)
    assert np.isnan([*law.icdf([-0.1, 1.1, np.nan]), law.cdf(np.nan)]).all()


def test_parameters_broadcast():
    law = Correlation([0.1, 0.9], [[3], [50]])
    assert law.batch_shape == (2, 2)
    assert law.icdf(0.3)[1, 0] == pytest.approx(Correlation(0.1, 50).icdf(0.3))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Correlation(1.0, 5), "`r`"),
        (lambda: Correlation(0.5, 2), "`n`"),
        (lambda: BehrensFisher(0.0, 1.0, 3, 3), "`se1`"),
        (lambda: BehrensFisher(1.0, 1.0, np.inf, 3), "`df1`"),
        (lambda: TruncatedPareto(3, 2.0, 1.0), "`low`"),
        (lambda: Law("cauchy"), "`family`"),
        (lambda: Law("normal", scale=0), "scale"),
    ],
)
def test_invalid_parameters_are_named(build, name):
    with pytest.raises(FiducialError, match=name):
        build()


@pytest.mark.parametrize(
    "law",
    [
        Law("t", (1,), 2.0, -3.0),
        Law("normal", map="exp"),
        Law("noncentral_t", (4, 3.0)),
        Law("f", (3, 4)),
        Law("chi2", (3,), map="sqrt"),
        Law("gamma", (2,), map="reciprocal"),
        Law("generalized_gamma", (2, -2), map="log"),
        Law("correlation", (0.4, 30)),
        Law("behrens_fisher", (1, 2, 3, 4), 5.0),
        Law("truncated_pareto", (1000, 2, 3), -2.0),
        Law("basu", (0.4, 3.0)),
    ],
    ids=lambda law: law.family,
)
def test_a_saved_law_inverts_its_own_tails(law):
    law, tails = Law.from_json(law.to_json()), np.array([1e-9, 0.01, 0.5])
    np.testing.assert_allclose(law.cdf(law.ppf(tails)), tails, rtol=1e-6, atol=1e-13)
    np.testing.assert_allclose(law.sf(law.isf(tails)), tails, rtol=1e-6)
    np.testing.assert_allclose(law.cdf(law.isf(0.2)), 0.8)


def test_a_decreasing_map_swaps_the_tails():
    law, peer = Law("gamma", (3,), scale=0.5, map="reciprocal"), stats.invgamma(3, scale=2)
    points = [-1.0, 0.0, 0.4, 3.0]
    np.testing.assert_allclose(law.cdf(points), peer.cdf(points))
    np.testing.assert_allclose(law.ppf([0.1, 0.8]), peer.ppf([0.1, 0.8]))


def test_a_point_mass_counts_in_both_tails():
    law = Law("point", loc=1.0)
    assert (law.cdf(1.0), law.sf(1.0), law.cdf(0.9), law.sf(1.1), law.ppf(0.3)) == (1, 1, 0, 0, 1)
