"""Groundwater alkalinity: tolerance and prediction limits under a gamma law.

Data: 27 concentrations in mg/L, from Gibbons (1994), as `Gibbons.et.al.09.Alkilinity.vec` in R's
EnvStats package.
"""

import numpy as np

import numpyro_fiducial as nf

alkalinity = [
    58, 82, 42, 28, 118, 96, 49, 54, 42, 51, 66, 89, 40, 51, 54, 55, 59, 42, 39, 40, 60, 63, 59,
    70, 32, 52, 79,
]  # fmt: skip

model = nf.models.gamma()
idata = model.sample(0, y=alkalinity)
print(nf.summary(idata), end="\n\n")
print(model.tolerance_interval(idata, content=0.9, side="upper"))
print("EnvStats' cube-root approximation is 97.7.", end="\n\n")

future = model.predict(1, idata, size=4)["posterior_predictive"]["y"].values
print(f"90% upper limit for the next sample: {np.quantile(future, 0.9):.0f}")
print(f"90% upper limit for all of the next four: {np.quantile(future.max(axis=-1), 0.9):.0f}")
