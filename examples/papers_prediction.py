"""Optimal linear prediction with dependent columns (Taraldsen & Lindqvist, section 3.3)."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import numpyro_fiducial as nf

X = pd.DataFrame({"overall": 1, "first": [1, 1, 1, 0, 0], "second": [0, 0, 0, 1, 1]})
y = [1.2, 0.7, 1.9, 3.1, 2.4]

for label, noise in [("Gaussian", None), ("Laplace", dist.Laplace())]:
    model = nf.models.linear(noise)
    idata = model.derive(
        model.sample(0, X=X, y=y), second_mean=lambda v: v["beta"][0] + v["beta"][2]
    )
    print(f"{label} noise: best estimate {nf.decide(idata, 'second_mean').action:.2f}")
    print(" ", nf.interval(idata, "second_mean"))
    new = model.predict(1, idata, X=X.tail(1))
    print(" ", nf.interval(new, "y", group="posterior_predictive"))

try:
    nf.interval(idata, "beta")
except nf.FiducialError as refusal:
    print("\nThe coefficients themselves are refused:", refusal)

signal = np.array([1 + 2j, -0.5 + 1j, 3 - 1j, 0.7 + 1.1j])
model = nf.models.linear()
idata = model.sample(0, X=[[1, 1j], [1, -1], [1, 2 - 1j], [1, 0.5j]], y=signal)
idata = model.derive(idata, real_part=lambda v: (v["beta"][0] + (1 + 1j) * v["beta"][1]).real)
print("\nComplex data:", nf.interval(idata, "real_part"))
