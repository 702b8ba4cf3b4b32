"""The life of ball bearings: a fiducial analysis beside its Haar-Bayes twin.

The model states only how the data arise. The library finds that a group acts, draws from the
fiducial, and derives the prior under which NumPyro's NUTS gives the same answer.

Data: millions of revolutions to failure of 23 bearings, from Lieblein and Zelen (1956),
Journal of Research of the National Bureau of Standards 57, 273, doi:10.6028/jres.057.033.
"""

import arviz as az
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

import numpyro_fiducial as nf

lives = [
    17.88, 28.92, 33.00, 41.52, 42.12, 45.60, 48.48, 51.84, 51.96, 54.12, 55.56, 67.80,
    68.64, 68.64, 68.88, 84.12, 93.12, 98.64, 105.12, 105.84, 127.92, 128.04, 173.40,
]  # fmt: skip


def weibull(y):
    shape = numpyro.param("shape", 1.0, constraint=constraints.positive)
    scale = numpyro.param("scale", 1.0, constraint=constraints.positive)
    with numpyro.plate("bearing", len(y)):
        u = numpyro.sample("u", dist.Exponential())
    # The B10 life, by which one bearing in ten has failed.
    numpyro.deterministic("b10", scale * (-jnp.log(0.9)) ** (1 / shape))
    nf.observe("y", scale * u ** (1 / shape), obs=y)


model = nf.FiducialModel(weibull)
print(model.explain(lives), end="\n\n")

fiducial = model.sample(0, lives, num_samples=50_000)
print(nf.summary(fiducial), end="\n\n")
print(nf.interval(fiducial, "b10", side="lower"))
print("Lawless's conditional limit, by numerical integration, is 16.95.", end="\n\n")

twin = model.haar_model(lives)
mcmc = MCMC(
    NUTS(twin, init_strategy=twin.init_strategy),
    num_warmup=500,
    num_samples=5000,
    num_chains=4,
    chain_method="vectorized",
    progress_bar=False,
)
mcmc.run(jax.random.key(0), lives)
print("Quantiles side by side; z is their difference in units of Monte Carlo error.")
print(nf.compare({"fiducial": fiducial, "haar_bayes": az.from_numpyro(mcmc)}))
