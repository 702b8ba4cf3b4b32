"""Which marginals of a joint fiducial are confidence statements, and what the others cover."""

import numpy as np

import numpyro_fiducial as nf

model = nf.models.normal()
y = [12.1, 11.4, 13.0, 12.6, 11.9, 12.8]
print(model.explain(y=y), end="\n\n")

functions = {
    "mu_plus_sigma": lambda v: v["mu"] + v["sigma"],
    "mu_over_sigma": lambda v: v["mu"] / v["sigma"],
    "mu_plus_variance": lambda v: v["mu"] + v["sigma"] ** 2,
    "mu_squared": lambda v: v["mu"] ** 2,
}
idata = model.derive(model.sample(0, y=y), **functions, above_13=nf.exceedance(13.0))
print(nf.summary(idata), end="\n\n")
print(model.tolerance_interval(idata, content=0.9), end="\n\n")

# The verdicts are about repeated sampling, so repeat: samples of 3, and 95% lower limits.
truth = {"mu": 0.1, "sigma": 0.5}
samples = np.random.default_rng(0).normal(truth["mu"], truth["sigma"], (300, 3))
fits = [model.sample(key, y=sample, num_chains=1) for key, sample in enumerate(samples)]
for name, function in functions.items():
    covered = [nf.interval(fit, function, side="lower").low <= function(truth) for fit in fits]
    print(f"{name:17} {nf.interval(idata, name).guarantee:12} covers {np.mean(covered):.0%}")
