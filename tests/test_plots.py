"""What each figure shows is read back from its artists, and checked against SciPy."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import numpyro_fiducial as nf
from tests.decisions import closed
from tests.decisions.closed import Y
from tests.support import Z

NORMAL = nf.models.normal()


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


@pytest.fixture(scope="module")
def fit():
    return NORMAL.sample(0, y=Y)


def curve(ax, label):
    (line,) = [line for line in ax.lines if label in line.get_label()]
    return np.array(line.get_data(), float)


def legend(ax):
    return " | ".join(text.get_text() for text in ax.get_legend().get_texts())


def test_density_with_interval_and_action(ax, fit):
    assert nf.plot_density(fit, "mu", ax=ax) is ax
    x, height = ax.lines[0].get_data()
    np.testing.assert_allclose(height, closed.student().pdf(x), rtol=1e-3)
    assert "95% interval (exact): 11.663 to 12.937" in legend(ax)
    assert "absolute loss: 12.300" in legend(ax)


def test_a_density_from_draws_stops_at_a_boundary_and_shows_its_atom(ax):
    draws = np.maximum(np.random.default_rng(0).normal(size=(4, 25_000)), 0)
    nf.plot_density(closed.result(tau=draws), "tau", ax=ax)
    x, height = ax.lines[0].get_data()
    assert not height[x < -0.01].any()
    # A kernel of at least 0.02 standard deviations has this error at the peak.
    error = np.sqrt(0.4 / (draws.size * 0.02 * np.sqrt(np.pi)))
    np.testing.assert_allclose(height[x > 0.01], stats.norm.pdf(x[x > 0.01]), atol=Z * error)
    assert "50% of the draws at 0" in legend(ax)


def test_confidence_curve(ax, fit):
    x, level = nf.plot_confidence_curve(fit, "mu", ax=ax).lines[0].get_data()
    np.testing.assert_allclose(level, abs(2 * closed.student().cdf(x) - 1), atol=1e-9)


def test_comparison_keeps_names_as_text(ax, fit):
    nf.plot_compare({"_mine": fit, r"$\broken{$": closed.normal()}, "mu", ax=ax)
    assert "_mine" in legend(ax)


def test_risk_is_a_parabola_under_squared_loss(ax, fit):
    x, risk = nf.plot_risk(fit, "mu", ax=ax).lines[0].get_data()
    draws = fit["posterior"]["mu"].values
    np.testing.assert_allclose(risk, draws.var() + (np.array(x) - draws.mean()) ** 2)


def test_infinite_risks_are_shown_as_an_excess(ax):
    nf.plot_risk(closed.normal(Y[:2], laws=True), "mu", "absolute", ax=ax)
    assert "infinite" in ax.get_ylabel()
    assert np.isfinite(ax.lines[0].get_ydata()).all()


def test_listed_actions_and_their_joint_losses(ax, fit):
    def cost(mu, action):
        return 20.0 * (mu < 12) if action == "ship" else 1.0

    choice = nf.decide(fit, "mu", cost, ["ship", "rework"])
    bars = nf.plot_risk(fit, "mu", cost, ["ship", "rework"], ax=Figure().subplots()).patches
    assert [bar.get_height() for bar in bars] == list(choice.risks.values())
    nf.plot_losses(choice, ax=ax)
    assert f"{choice.risks['ship'] / 20:.0%}" in ax.get_title()


def test_studies(ax):
    truth, options = {"mu": 0.0, "sigma": 1.0}, {"size": 6, "num_datasets": 40}
    rivals = {"range": lambda data, level: {"mu": (data["y"].min(), data["y"].max())}}
    study = nf.coverage(NORMAL, 0, truth, rivals=rivals, **options)
    nf.plot_coverage(study, "mu", ax=ax)
    for method in ("fiducial", "range"):
        expected = study["coverage"].sel({"method": method, "quantity": "mu", "side": "both"})
        np.testing.assert_array_equal(curve(ax, method), [[0.9, 0.95], expected])
    rules = {"first": lambda data: data["y"][0]}
    risks = nf.frequentist_risk(NORMAL, 0, truth, var="mu", loss="squared", rules=rules, **options)
    assert nf.plot_losses(risks, ax=Figure().subplots()).get_ylabel() == "loss of first"


def test_the_drawn_region_holds_its_share_of_the_draws(ax, fit):
    nf.plot_region(NORMAL, fit, levels=[0.9], ax=ax)
    points = np.column_stack([fit["posterior"][name].values.ravel() for name in ("mu", "sigma")])
    share = ax.collections[-1].get_paths()[0].contains_points(points).mean()
    assert share == pytest.approx(0.9, abs=Z * np.sqrt(0.09 / len(points)))


def test_a_line_has_the_textbook_prediction_band(ax):
    x = np.linspace(0, 10, 12)
    y = 1 + 0.5 * x + np.random.default_rng(0).normal(size=12)
    model = nf.models.linear()
    idata = model.sample(0, X=pd.DataFrame({"one": 1.0, "dose": x}), y=y)
    nf.plot_fit(model, idata, span=(0, 15), ax=ax)
    grid, low = curve(ax, "prediction")
    line = stats.linregress(x, y)
    spread = line.stderr * np.sqrt(12 * x.var() * (1 + 1 / 12) + (grid - x.mean()) ** 2)
    shares = stats.t(10).cdf((low - line.intercept - line.slope * grid) / spread)
    np.testing.assert_allclose(shares, 0.025, atol=Z * np.sqrt(0.025 * 0.975 / 4000))
    assert (ax.get_xlabel(), grid[-1]) == ("dose", 15)
    assert "tolerance, 90% content (exact)" in legend(ax)
    with pytest.raises(nf.FiducialError, match="one law"):
        nf.plot_probability(model, idata)


def test_censored_lifetimes(ax):
    times, censored = np.array([31, 40, 58, 62, 75, 90, 104, 120.0]), np.isin(range(8), [1, 4, 7])
    model = nf.models.weibull()
    idata = model.sample(0, y=times, right_censored=censored)
    nf.plot_probability(model, idata, ax=ax)
    values, heights = curve(ax, "observed")
    estimate = stats.ecdf(stats.CensoredData.right_censored(times, censored)).cdf
    middle = (estimate.evaluate(values) + estimate.evaluate(values - 0.5)) / 2
    np.testing.assert_allclose(stats.gumbel_l.cdf(heights), middle)
    assert ax.get_title() == "Weibull paper"
    assert list(curve(ax, "3 right-censored")[0]) == [40, 75, 120]
    assert curve(nf.plot_noise(model, idata, ax=Figure().subplots()), "noise u").shape == (2, 8)


def test_groups_get_curves_of_their_own(ax):
    x, lot = np.tile([0.0, 3, 6, 12], 2), np.repeat(["A", "B"], 4)
    X = np.column_stack([lot == "A", lot == "B", x])
    y = X @ [100, 104, -0.2] + np.random.default_rng(0).normal(size=8)
    model = nf.models.linear()
    idata = model.sample(0, X=X, y=y)
    with pytest.raises(nf.FiducialError, match="no single curve"):
        nf.plot_fit(model, idata, x, ax=ax)
    nf.plot_fit(model, idata, x, by=lot, ax=ax)
    fitted = X @ np.linalg.lstsq(X, y)[0]
    # No fitted value has a larger standard error than one observation.
    error = 1.4 * np.sqrt(((y - fitted) ** 2).sum() / 5 / 4000)
    for name in "AB":
        expected = x[lot == name], fitted[lot == name]
        np.testing.assert_allclose(curve(ax, name), expected, atol=Z * error)


def test_normal_noise_is_the_standardized_data(ax, fit):
    _, scores = curve(nf.plot_noise(NORMAL, fit, ax=ax), "noise u")
    draws = fit["posterior"]
    noise = (np.sort(Y) - draws["mu"].values.reshape(-1, 1)) / draws["sigma"].values.reshape(-1, 1)
    np.testing.assert_allclose((noise < scores).mean(axis=0), 0.5, atol=Z * 0.5 / np.sqrt(400))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: nf.plot_density(closed.binomial([1, 2], 5), "p"), "takes a scalar"),
        (lambda fit: nf.plot_density(closed.rank_deficient(), "beta"), "unidentified"),
        (lambda fit: nf.plot_compare(fit, "mu"), "dict of results"),
        (lambda fit: nf.plot_losses(nf.decide(fit, "mu")), "with `actions`"),
        (lambda fit: nf.plot_coverage(fit), "result of `coverage`"),
        (lambda fit: nf.plot_region(NORMAL, fit, "tau"), "two of the unknowns"),
        (lambda fit: nf.plot_fit(NORMAL, fit), "single covariate"),
        (lambda fit: nf.plot_probability(NORMAL, fit, "logistic"), "`paper`"),
    ],
)
def test_mistakes_are_named(fit, call, message):
    with pytest.raises(nf.FiducialError, match=message):
        call(fit)
