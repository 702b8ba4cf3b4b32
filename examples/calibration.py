"""Ozone monitors: inverse calibration, and an uncertainty budget.

Data: 36 paired readings of a reference and a customer's monitor, the set "Norris" of NIST's
Statistical Reference Datasets, https://www.itl.nist.gov/div898/strd/. The new readings and the
limit on drift are made up for the example.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy import stats

import numpyro_fiducial as nf

reference = [
    0.2, 337.4, 118.2, 884.6, 10.1, 226.5, 666.3, 996.3, 448.6, 777.0, 558.2, 0.4, 0.6, 775.5,
    666.9, 338.0, 447.5, 11.6, 556.0, 228.1, 995.8, 887.6, 120.2, 0.3, 0.3, 556.8, 339.1, 887.2,
    999.0, 779.0, 11.1, 118.3, 229.2, 669.1, 448.9, 0.5,
]  # fmt: skip
monitor = [
    0.1, 338.8, 118.1, 888.0, 9.2, 228.1, 668.5, 998.5, 449.1, 778.9, 559.2, 0.3, 0.1, 778.1,
    668.8, 339.3, 448.9, 10.8, 557.7, 228.3, 998.0, 888.8, 119.6, 0.3, 0.6, 557.6, 339.3, 888.0,
    998.5, 778.9, 10.2, 117.6, 228.9, 668.4, 449.2, 0.2,
]  # fmt: skip


def calibration(x, y, reading):
    a, b = numpyro.param("a", 0.0), numpyro.param("b", 1.0)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    with numpyro.plate("standard", len(x)):
        nf.observe("y", a + b * x + sigma * numpyro.sample("u", dist.Normal()), obs=y)
    # The new reading has noise of its own, which no data constrain.
    error = sigma * numpyro.sample("u_reading", dist.Normal())
    numpyro.deterministic("amount", (reading - error - a) / b)


idata = nf.FiducialModel(calibration).sample(0, reference, monitor, 500.0)
print(nf.interval(idata, "amount"))

# Fieller's limits are the roots of a quadratic in the distance from the mean reference.
fit, size, offset = stats.linregress(reference, monitor), len(monitor), 500.0 - np.mean(monitor)
bound = (stats.t(size - 2).ppf(0.975) * fit.stderr) ** 2
constant = offset**2 - bound * (size + 1) * np.var(reference)
roots = np.roots([fit.slope**2 - bound, -2 * fit.slope * offset, constant])
print("Fieller's limits:", (np.mean(reference) + np.sort(roots)).round(2), end="\n\n")


def amount(reading, level, slope, drift):
    return np.mean(reference) + (reading - drift - level) / slope


# The line's level at the mean reference is uncorrelated with its slope.
model = nf.models.measurement(amount, drift=dist.Uniform(-0.5, 0.5))
idata = model.sample(
    0,
    reading=[499.2, 500.9, 500.3, 499.6],
    level={"mean": np.mean(monitor), "se": fit.stderr * np.std(reference), "df": size - 2},
    slope={"mean": fit.slope, "se": fit.stderr, "df": size - 2},
)
print(model.report(idata).to_string(), end="\n\n")
print(model.budget(idata))
