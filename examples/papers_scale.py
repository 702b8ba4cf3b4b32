"""Three remedies for more equations than unknowns (Taraldsen & Lindqvist, sections 2 and 3.2)."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions.constraints import positive

import numpyro_fiducial as nf


def report(title, idata, name="theta"):
    print(f"\n{title}\n  {nf.interval(idata, name)}")
    for loss, equation in [("squared", 7), ("relative", 13), ("log", 14)]:
        decision = nf.decide(idata, name, loss=loss)
        print(f"  loss {equation:>2}: action {decision.action:.3f}, risk {decision.risk:.4f}")


# 1. A sufficient statistic: the total of a gamma sample gives one equation for one unknown.
report("Gamma scale", nf.models.gamma_scale(shape=2).sample(0, y=[2.1, 9.4, 5.0, 7.7, 5.8]))


# 2. A larger model, with one scale for each equation, conditioned back onto the diagonal.
def two_scales(y):
    for index in (0, 1):
        theta = numpyro.param(f"theta{index + 1}", 1.0, constraint=positive)
        u = numpyro.sample(f"u{index + 1}", dist.Uniform(0.5, 1.5))
        nf.observe(f"y{index + 1}", theta * u, obs=y[index])


y = np.array([2.6, 1.4])
for title, condition in {
    "θ1 − θ2 = 0": lambda params: params["theta1"] - params["theta2"],
    "θ1 / θ2 = 1": lambda params: params["theta1"] / params["theta2"] - 1,
}.items():
    model = nf.FiducialModel(two_scales).given(condition, eliminate="theta2")
    report(f"Two scales, given {title}", model.sample(0, y), "theta1")

# 3. The maximal invariant min(y) / max(y). This agrees with conditioning on the ratio.
uniform = nf.models.scaled_uniform(k=0.5)
report("Scaled uniform, given the maximal invariant", uniform.sample(0, y=y))
report("The same extremes among five values", uniform.sample(0, y=[2.6, 1.4, 1.9, 2.2, 1.6]))
