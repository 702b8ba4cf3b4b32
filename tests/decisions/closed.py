"""Results built from NumPy draws of closed forms, with no sampler involved."""

import numpy as np
from scipy import stats

from numpyro_fiducial import results
from numpyro_fiducial.distributions.laws import Law

Y = np.array([12.1, 11.4, 13.0, 12.6, 11.9, 12.8])


def result(**posterior):
    return results.build({"posterior": posterior})


def normal(y=Y, *, seed=0, draws=1000, laws=False):
    rng, n, size = np.random.default_rng(seed), len(y), (4, draws)
    squares = np.var(y) * n
    sigma = np.sqrt(squares / rng.chisquare(n - 1, size))
    groups = {
        "posterior": {"mu": np.mean(y) + sigma * rng.normal(size=size) / n**0.5, "sigma": sigma},
        "guarantees": {"mu": "exact", "sigma": "exact"},
    }
    if laws:
        groups["laws"] = {
            "mu": Law("t", (n - 1,), np.mean(y), stats.sem(y)).to_json(),
            "sigma": Law("inverse_gamma", ((n - 1) / 2,), 0, squares / 2, "sqrt").to_json(),
        }
        groups["moments"] = {"mu": [-1, n - 1], "sigma": [-np.inf, n - 1]}
    return results.build(groups, attrs={"num_observed": n, "num_censored": 0})


def student(y=Y):
    return stats.t(len(y) - 1, np.mean(y), stats.sem(y))


def gamma_scale(a, total, *, laws=False, draws=1000):
    groups = {"posterior": {"theta": total / np.random.default_rng(1).gamma(a, size=(4, draws))}}
    if laws:
        groups["laws"] = {"theta": Law("inverse_gamma", (a,), 0, total).to_json()}
        groups["moments"] = {"theta": [-np.inf, a]}
    return results.build(groups)


def binomial(counts, trials, *, laws=False):
    rng = np.random.default_rng(2)
    ordered = np.pad(np.sort(rng.random((4, 1000, len(counts), trials))), [(0, 0)] * 3 + [(1, 1)])
    ordered[..., -1] = 1
    bounds = np.stack([ordered[:, :, i, r : r + 2] for i, r in enumerate(counts)], axis=2)
    chosen = np.where(rng.random(bounds.shape[:-1]) < 0.5, bounds[..., 0], bounds[..., 1])
    groups = {"posterior": {"p": chosen}, "bounds": {"p": bounds}}
    if laws:
        ends = [
            [
                Law("beta", (r, trials - r + 1)) if r else Law("point"),
                Law("beta", (r + 1, trials - r)),
            ]
            for r in counts
        ]
        groups["laws"] = {"p": [[law.to_json() for law in pair] for pair in ends]}
    return results.build(groups)


def rank_deficient():
    """Only beta[0] + beta[1] and beta[2] are determined."""
    beta = np.random.default_rng(3).normal(size=(4, 1000, 3))
    return results.build(
        {
            "posterior": {"beta": beta},
            "alternatives": {"beta": beta[:1, :8] + np.array([1, -1, 0])},
            "guarantees": {"beta": ["unidentified", "unidentified", "exact"]},
        },
        variable_attrs={"guarantees": {"beta": {"reason": "columns 0 and 1 are dependent"}}},
    )
