"""How often do 95% lower limits for the B10 life hold, from a Weibull sample of eight?

The fiducial limits are exact. The usual large-sample methods promise 95% and give about 80%.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import numpyro_fiducial as nf


def weibull(y):
    mu = numpyro.param("mu", 0.0)
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    with numpyro.plate("unit", len(y)):
        u = numpyro.sample("u", dist.Gumbel())
    numpyro.deterministic("b10", jnp.exp(mu + sigma * np.log(-np.log(0.9))))
    nf.observe("y", jnp.exp(mu - sigma * u), obs=y)


study = nf.coverage(
    nf.FiducialModel(weibull),
    0,
    {"mu": 1.0, "sigma": 0.5},
    y=np.zeros(8),  # only the shape is used
    num_datasets=500,
    levels=[0.95],
    quantities=["b10"],
    rivals=["wald", "bootstrap", "flat"],
)
lower = study.sel(quantity="b10", level=0.95, side="lower", drop=True)
print(lower[["coverage", "mcse", "failed"]].to_dataframe().round(3))
