"""An exact joint confidence set for a location and a scale, with heavy-tailed noise.

The data are Darwin's (1876) differences in height, in eighths of an inch, between cross-fertilised
and self-fertilised maize.
"""

import numpy as np
import numpyro.distributions as dist

import numpyro_fiducial as nf

heights = [49, -67, 8, 16, 6, 23, 28, 41, 14, 29, 56, 24, 75, 60, -48]
model = nf.models.location_scale(dist.StudentT(3))
region = model.region(model.sample(0, y=heights), level=0.95)
print(region)
print("Holds mu = 0, sigma = 30:", region.contains({"mu": 0, "sigma": 30}), end="\n\n")

mus, sigmas = np.linspace(-10, 60, 71), np.arange(60, 5, -4)
inside = region.contains({"mu": mus, "sigma": sigmas[:, None]})
for sigma, row in zip(sigmas, inside, strict=True):
    print(f"sigma {sigma:3} " + "".join(np.where(row, "#", ".")))
print("mu        " + "".join(f"{mu:<10.0f}" for mu in mus[::10]))
