"""The exact fiducial law of a gamma shape, from the ratio of arithmetic to geometric mean.

For n values of shape a, the statistic W = n log(mean / geometric mean) has the Laplace transform
g(a + s) / g(a), with g(z) = n^(nz) Γ(z)^n / Γ(nz). Its CDF is an integral along a parabola
through the saddle point, and that path depends on W and n but not on a.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import special

from numpyro_fiducial.distributions.formulas import Family
from numpyro_fiducial.distributions.special import STIRLING
from numpyro_fiducial.numerics.arrays import library_of

NUM_NODES = 64
SHIFT = 12


def _stirling_error(z: Any) -> Any:
    """Log Γ(z) less Stirling's formula, up to a multiple of 2πi, off the negative axis."""
    xp = library_of(z)
    near = abs(z) < 2 * SHIFT
    low = xp.where(near, z, 1.0)
    raised = low + SHIFT
    rising = ((low[..., None] + np.arange(1, SHIFT)) / raised[..., None]).prod(axis=-1)
    shift = (low + 0.5) * (xp.log(raised) - xp.log(low)) - SHIFT - xp.log(rising)
    inverse = 1 / xp.where(near, raised, z)
    return inverse * xp.polyval(np.array(STIRLING[::-1]), inverse**2) + xp.where(near, shift, 0.0)


def _log_g(z: Any, n: float) -> Any:
    xp = library_of(z)
    own, total = _stirling_error(xp.stack([z, n * z]))
    return n * own - total - (n - 1) / 2 * xp.log(z)


def saddle(statistic: Any, n: float) -> Any:
    """The shape at which `statistic` is the expected value of W."""
    xp = library_of(statistic)
    # z E(W) moves only from n - 1 to half of that, so a coarse table of it inverts well.
    z = np.geomspace(1e-7, 1e7, 4096)
    expected = _log_g(z * (1 + 1e-4j), n).imag / -1e-4
    log_w = xp.log(statistic)
    return xp.interp(-log_w, np.log(z / expected), expected) / statistic


def tails(shape: Any, statistic: Any, n: float) -> tuple[Any, Any]:
    """P(W <= statistic) and its complement, at each `shape`. They rise and fall with it."""
    xp = library_of(shape)
    centre = saddle(statistic, n)
    step = xp.sqrt(40 / (statistic * centre)) / NUM_NODES
    root = 1 + 1j * step * (np.arange(NUM_NODES) + 0.5)
    z, pole = centre * root**2, shape[..., None]
    exponent = (z - pole) * statistic + _log_g(z, n) - _log_g(pole, n)
    integral = 2 * step * centre / np.pi * (xp.exp(exponent) * root / (z - pole)).real.sum(axis=-1)
    # The pole at z = shape adds its residue, which the midpoint rule turns into this smooth step.
    side = 2 * np.pi * (xp.sqrt(shape / centre) - 1) / step
    return xp.exp(-xp.logaddexp(0.0, -side)) + integral, xp.exp(-xp.logaddexp(0.0, side)) - integral


def _tail(x: Any, statistic: float, n: float, upper: bool) -> Any:
    shape = np.asarray(np.clip(x, 1e-300, 1e200 / n))
    with np.errstate(all="ignore"):
        value = np.clip(tails(shape, np.float64(statistic), n)[upper], 0.0, 1.0)
    return np.where(np.asarray(x) <= 0, float(upper), value)


def _quantile(q: Any, statistic: float, n: float, upper: bool) -> Any:
    from scipy.optimize.elementwise import find_root

    def excess(log_shape: Any, q: Any) -> Any:
        return _tail(np.exp(log_shape), statistic, n, upper) - q

    # 2aW lies between chi-squared variables with n - 1 and 2(n - 1) degrees of freedom.
    inverse = special.gammainccinv if upper else special.gammaincinv
    with np.errstate(all="ignore"):
        ends = [np.log(inverse(df, q) / statistic) for df in ((n - 1) / 2, n - 1)]
        found = find_root(excess, (ends[0] - 1, ends[1] + 1), args=(q,)).x
    return np.exp(np.where(np.isfinite(found), found, ends[0]))


FAMILY = Family(
    cdf=partial(_tail, upper=False),
    sf=partial(_tail, upper=True),
    ppf=partial(_quantile, upper=False),
    isf=partial(_quantile, upper=True),
)
