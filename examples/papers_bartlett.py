"""Bartlett (1939), section by section, and where he and Fisher disagree."""

from itertools import count

from jax.scipy.special import gammainc, ndtr
from numpyro.distributions.constraints import positive
from scipy import stats

import numpyro_fiducial as nf
from numpyro_fiducial import bartlett

print("Section 3. Three successes in ten trials")
print(" ", nf.interval(nf.models.binomial().sample(0, trials=10, y=3), "p"))
print("  Successes in the next twenty:", bartlett.future_count(3, 10, 20))
print(
    "  The next trial:", bartlett.next_trial(3, 10), "| after 0 of 19:", bartlett.next_trial(0, 19)
)

print("\nSections 2 and 4. Segal's construction for a normal sample of five")
segal = nf.models.from_cdf(
    lambda squares, n, sigma: gammainc((n - 1) / 2, squares / (2 * sigma**2)),
    lambda mean, n, mu, sigma: ndtr((mean - mu) / sigma * n**0.5),
    params={"mu": 0.0, "sigma": (1.0, positive)},
    supports={"squares": positive},
)
print(nf.summary(segal.sample(0, squares=16.0, mean=1.0, n=5)))

print("\nSection 5. The next four values")
future = bartlett.future_sample(mean=1.0, sd=2.0, size=5, future_size=4)
for name, law in future._asdict().items():
    print(f"  {name}: {law.ppf([0.025, 0.975]).round(2)}")

print("\nSection 5. Integrating the joint fiducial is exact for m + σ, but not for m + σ²")
study = nf.coverage(
    nf.models.normal(),
    0,
    {"mu": 0.0, "sigma": 0.5},
    size=3,
    num_datasets=1000,
    levels=(0.95,),
    quantities={
        "m + σ": lambda v: v["mu"] + v["sigma"],
        "m + σ²": lambda v: v["mu"] + v["sigma"] ** 2,
    },
)
print(study["coverage"].to_series().round(3))

print("\nSection 6. Two samples of two: Fisher's limits cover too often, Bartlett's as stated")
seeds = count()


def random_sign(data, level):
    x, y = data["x"], data["y"]
    law = bartlett.random_sign(next(seeds), x.mean() - y.mean(), stats.sem(x), stats.sem(y))
    return {"delta": (law.ppf((1 - level) / 2), law.isf((1 - level) / 2))}


truth = {"mu_x": 0.0, "sigma_x": 1.0, "mu_y": 0.0, "sigma_y": 1.0}
study = nf.coverage(
    nf.models.behrens_fisher(),
    0,
    truth,
    size=2,
    num_datasets=1000,
    levels=(0.95,),
    quantities=["delta"],
    rivals={"random sign": random_sign},
)
print(study["coverage"].to_series().round(3))

print("\nSection 7. A difference of 12.5, with standard errors 3 and 4")
print(" ", bartlett.approximate_test(12.5, 3, 4, df1=4, df2=4))
print("  True level at φ = 0.01, 0.1, 1:", bartlett.true_size(2.5, 4, 4, [0.01, 0.1, 1]).round(4))
print(
    "  Limits if φ = 1:", bartlett.difference_given_ratio(12.5, 3, 4, 4, 4, 1).ppf([0.025, 0.975])
)
