"""Random effects, many unknowns, and the boundaries that the data do not exclude."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import signal, stats

import numpyro_fiducial as nf
from numpyro_fiducial.samplers.diagnostics import chains_pass
from tests.support import CASES, assert_law, assert_quantiles, assert_share, draws

GROUP = np.repeat(np.arange(6), 5)
DYESTUFF = np.ravel(CASES["dyestuff"]["data"]["groups"]).astype(float)
NO_EFFECT = np.ravel(CASES["dyestuff2"]["data"]["groups"])


def one_way(group, size, y=None):
    mu = numpyro.param("mu", 0.0)
    tau = numpyro.param("tau", 1.0, constraint=constraints.positive)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    with numpyro.plate("batch", size):
        b = numpyro.sample("b", dist.Normal(mu, tau))
    numpyro.deterministic("icc", tau**2 / (tau**2 + sigma**2))
    numpyro.sample("y", dist.Normal(b[group], sigma), obs=y)


ONE_WAY = nf.FiducialModel(one_way)


def reference_quantiles(y, size):
    """By importance sampling from the mean-square pivots, with the effects drawn exactly."""
    rng, count, each = np.random.default_rng(0), 400_000, len(y) // size
    means = y.reshape(size, each).mean(axis=1)
    within = ((y.reshape(size, each) - means[:, None]) ** 2).sum()
    sigma2 = within / rng.chisquare(len(y) - size, count)
    total = size * means.var() / rng.chisquare(size - 1, count)
    sigma2, total = (part[total > sigma2 / each] for part in (sigma2, total))
    tau2 = total - sigma2 / each
    mu = means.mean() + np.sqrt(total / size) * rng.normal(size=len(total))
    b = (np.sqrt(tau2) / total * (means[:, None] - mu)).T
    b += np.sqrt(sigma2 / each / total)[:, None] * rng.normal(size=b.shape)
    # The Jacobian is the volume of the columns (1, b, y), over sigma.
    b, centred = b - b.mean(axis=1, keepdims=True), means - means.mean()
    bb = (b**2).sum(axis=1)
    volume = np.sqrt(bb * (within + each * centred @ centred) - each * (b @ centred) ** 2)
    weights = volume * total / np.sqrt(tau2)
    levels = [0.025, 0.25, 0.5, 0.75, 0.975]
    variables = {"mu": mu, "tau": np.sqrt(tau2), "sigma": np.sqrt(sigma2)}
    return {
        name: dict(
            zip(levels, np.quantile(v, levels, weights=weights, method="inverted_cdf"), strict=True)
        )
        for name, v in variables.items()
    }


@pytest.fixture(scope="module")
def fit():
    return ONE_WAY.sample(0, GROUP, 6, y=DYESTUFF)


def separated(factor):
    return DYESTUFF + factor * np.array([3.0, -1, 0.5, 2, -4, 1])[GROUP]


@pytest.mark.parametrize(
    "y", [DYESTUFF, 1e-12 * DYESTUFF, 1e12 * DYESTUFF, 5e10 + DYESTUFF, separated(1e5)]
)
def test_random_effects_match_importance_sampling_in_any_units(y):
    idata = ONE_WAY.sample(1, GROUP, 6, y=y)
    assert idata["posterior"].attrs["fiducial_kind"] == "generalized"
    for name, expected in reference_quantiles(y, 6).items():
        assert_quantiles(draws(idata, name), expected)


def test_many_groups():
    rng, group = np.random.default_rng(2), np.repeat(np.arange(20), 3)
    y = 100 + 10 * rng.normal(size=20)[group] + rng.normal(size=60)
    idata = ONE_WAY.sample(2, group, 20, y=y)
    for name, expected in reference_quantiles(y, 20).items():
        assert_quantiles(draws(idata, name), expected)


def test_groups_without_spread_have_no_fiducial():
    with pytest.raises(nf.FiducialError, match="No fiducial exists"):
        ONE_WAY.sample(0, GROUP, 6, y=DYESTUFF[::5][GROUP])


def test_seen_groups_keep_their_effects_and_new_ones_get_their_own(fit):
    y = draws(ONE_WAY.predict(0, fit, [4, 6], 7), "y", "posterior_predictive")
    mu, tau, sigma = (draws(fit, name) for name in ("mu", "tau", "sigma"))
    assert_law((y[..., 0] - draws(fit, "b", "noise")[..., 4]) / sigma, stats.norm())
    assert_law((y[..., 1] - mu) / np.hypot(tau, sigma), stats.norm())


def test_the_pointwise_likelihood_is_given_the_effects(fit):
    effects, sigma = draws(fit, "b", "noise"), draws(fit, "sigma")[..., None]
    np.testing.assert_allclose(
        draws(ONE_WAY.log_likelihood(fit), "y", "log_likelihood"),
        stats.norm.logpdf(DYESTUFF, effects[..., GROUP], sigma),
    )


def assert_edge(idata, name, expected):
    """The test simulates until 100 scores exceed the observed one, and at most 2000 times."""
    assert_share(draws(idata, name, "edge_pvalues")[0], expected, min(2000, 100 / expected))


@pytest.mark.parametrize("y", [NO_EFFECT, DYESTUFF, NO_EFFECT + 2.5 * (GROUP % 2)])
def test_the_boundary_is_tested_as_by_the_f_test(y):
    idata = ONE_WAY.sample(3, GROUP, 6, y=y)
    expected = stats.f_oneway(*y.reshape(6, 5)).pvalue
    for name in ("tau", "icc"):
        assert_edge(idata, name, expected)
        assert (nf.interval(idata, name).low == 0) == (expected > 0.025)
    assert nf.interval(idata, "sigma").low > 0


def test_the_boundary_of_a_meta_analysis_is_tested_by_its_score():
    def studies(se, y):
        tau = numpyro.param("tau", 1.0, constraint=constraints.positive)
        numpyro.deterministic("precision", 1 / tau)
        numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0), jnp.sqrt(se**2 + tau**2)), obs=y)

    def score(y):
        mean = (y / se**2).sum(axis=-1, keepdims=True) / (1 / se**2).sum()
        return ((y - mean) ** 2 / se**4).sum(axis=-1)

    se, y = np.array([1.0, 1.5, 0.8, 2.0, 1.2]), np.array([0.3, 2.9, -0.7, 1.0, 1.9])
    expected = np.mean(score(se * np.random.default_rng(0).normal(size=(10**5, 5))) > score(y))
    idata = nf.FiducialModel(studies).sample(0, se, y)
    assert_edge(idata, "tau", expected)
    assert nf.interval(idata, "tau").low == 0
    assert nf.interval(idata, "precision").high == np.inf


def test_random_effects_in_a_compiled_sampler():
    sampler = ONE_WAY.sampler(GROUP, 6, y=NO_EFFECT, num_samples=4000)
    with jax.enable_x64(True):
        variables, info = sampler(jax.random.key(0), {"y": DYESTUFF})
    assert info.ok
    assert_quantiles(variables["tau"][None], reference_quantiles(DYESTUFF, 6)["tau"])


def test_a_hundred_unknowns():
    def linear(X, y):
        beta = numpyro.param("beta", jnp.zeros(X.shape[1]))
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)

    rng = np.random.default_rng(0)
    X = (rng.normal(size=(103, 99)) + 1) * np.logspace(-4, 4, 99)
    y = 1e6 * rng.normal(size=103)
    idata = nf.FiducialModel(linear).sample(0, X, y)
    inverse = np.linalg.pinv(X)
    sse = ((y - X @ (inverse @ y)) ** 2).sum()
    assert_law(draws(idata, "sigma") ** 2, stats.invgamma(2, scale=sse / 2))
    for j in (0, 50, 98):
        law = stats.t(4, inverse[j] @ y, np.sqrt(sse / 4) * np.linalg.norm(inverse[j]))
        assert_law(draws(idata, "beta")[..., j], law)


def test_the_chain_check_tells_good_chains_from_bad():
    rng = np.random.default_rng(0)

    def chains(memory, shape=(4, 1000, 3)):
        return signal.lfilter([1], [1, -memory], rng.normal(size=shape), axis=1)

    for shape in [(4, 1000, 3), (1, 1000, 3), (1, 60, 3), (4, 2, 3), (4, 1000, 200)]:
        assert all(chains_pass(np.sinh(3 * chains(0.5, shape))) for _ in range(20))
    apart, sticky_tail, broken = chains(0), chains(0), chains(0)
    apart[0, :, 1] += 1
    sticky_tail[2, 300:450, 0] = 3.0
    broken[1, 5, 2] = np.nan
    for bad in (chains(0.95), apart, sticky_tail, broken, np.ones((4, 1000, 3))):
        assert not chains_pass(bad)
        assert not jax.jit(chains_pass)(bad)
    assert jax.jit(chains_pass)(chains(0.5))


def test_predictions_match_groups_by_label():
    def prepare(names, y=None):
        labels, group = np.unique(names, return_inverse=True)
        return {"group": group, "size": len(labels), "y": y}, {"batch": labels}

    model = nf.FiducialModel(one_way, prepare=prepare)
    idata = model.sample(0, np.array(list("bcdefg"))[GROUP], y=separated(1e3))
    y = draws(model.predict(0, idata, ["f", "a"]), "y", "posterior_predictive")
    mu, tau, sigma = (draws(idata, name) for name in ("mu", "tau", "sigma"))
    assert_law((y[..., 0] - draws(idata, "b", "noise")[..., 4]) / sigma, stats.norm())
    assert_law((y[..., 1] - mu) / np.hypot(tau, sigma), stats.norm())
