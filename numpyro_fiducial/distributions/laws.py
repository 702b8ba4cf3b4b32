"""The exact fiducial law of a scalar variable, as a record that can be saved with a result."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from numpyro_fiducial.distributions import gamma_shape
from numpyro_fiducial.distributions.behrens_fisher import BehrensFisher
from numpyro_fiducial.distributions.correlation import Correlation
from numpyro_fiducial.distributions.formulas import Family, in_numpy
from numpyro_fiducial.distributions.truncated_pareto import TruncatedPareto
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.numerics.arrays import library_of


class _Map(NamedTuple):
    """A monotone function; `inverse` sends values beyond its range to the nearer end."""

    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    increasing: bool = True


def _from_scipy(name: str) -> Family:
    def method(which: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            from scipy import stats

            return getattr(getattr(stats, name), which)(*arguments)

        return call

    return Family(*map(method, Family._fields))


def _f_quantile(q: Any, numerator_df: float, denominator_df: float) -> Any:
    # Taking the beta variable and its complement separately keeps both tails accurate.
    a, b = numerator_df / 2, denominator_df / 2
    return b * special.betaincinv(a, b, q) / (a * special.betainccinv(b, a, q))


def _basu_pivot(rho: Any, slope: float, norm: float) -> Any:
    rho = np.clip(rho, -1.0, 1.0)
    return norm * (rho - slope) / np.sqrt((1 - rho) * (1 + rho))


def solve_basu(pivot: Any, slope: Any, norm: Any) -> Any:
    """The correlation at which the pivot of Basu's example takes this value."""
    xp = library_of(pivot)
    angle = xp.arctan(pivot / norm)
    return xp.sin(angle + xp.arcsin(slope * xp.cos(angle)))


_FAMILIES = {
    "normal": _from_scipy("norm"),
    "t": _from_scipy("t"),
    "noncentral_t": _from_scipy("nct"),
    "chi2": _from_scipy("chi2"),
    "gamma": _from_scipy("gamma"),
    "inverse_gamma": _from_scipy("invgamma"),
    "generalized_gamma": _from_scipy("gengamma"),
    "f": _from_scipy("f")._replace(ppf=_f_quantile, isf=lambda q, a, b: 1 / _f_quantile(q, b, a)),
    "beta": _from_scipy("beta"),
    "correlation": Family(*map(in_numpy, Correlation.family)),
    "behrens_fisher": Family(*map(in_numpy, BehrensFisher.family)),
    "truncated_pareto": Family(*map(in_numpy, TruncatedPareto.family)),
    "gamma_shape": gamma_shape.FAMILY,
    "basu": Family(
        cdf=lambda x, *shape: special.ndtr(_basu_pivot(x, *shape)),
        sf=lambda x, *shape: special.ndtr(-_basu_pivot(x, *shape)),
        ppf=lambda q, *shape: solve_basu(special.ndtri(q), *shape),
        isf=lambda q, *shape: solve_basu(-special.ndtri(q), *shape),
    ),
    "point": Family(
        cdf=lambda x: np.heaviside(x, 1.0),
        sf=lambda x: np.heaviside(-x, 1.0),
        ppf=lambda q: 0.0 * q,
        isf=lambda q: 0.0 * q,
    ),
}

_MAPS = {
    "identity": _Map(lambda x: x, lambda x: x),
    "exp": _Map(np.exp, lambda x: np.log(np.maximum(x, 0.0))),
    "log": _Map(np.log, np.exp),
    "tanh": _Map(np.tanh, lambda x: np.arctanh(np.clip(x, -1.0, 1.0))),
    "sqrt": _Map(np.sqrt, lambda x: x * np.abs(x)),
    "reciprocal": _Map(np.reciprocal, lambda x: 1 / np.abs(np.maximum(x, 0.0)), increasing=False),
    "tanh_half_log": _Map(
        lambda x: np.tanh(np.log(x) / 2), lambda x: np.exp(2 * np.arctanh(np.clip(x, -1.0, 1.0)))
    ),
}


@dataclass(frozen=True)
class Law:
    """The law of ``map(loc + scale * W)``, with W from a standard family.

    Every method works on NumPy arrays in float64, and stays accurate far into its own tail.

    Attributes
    ----------
    family, shape
        W's family and its shape parameters: ``"normal"`` and ``"point"`` (W = 0) have none;
        ``"t"`` and ``"chi2"`` (df); ``"noncentral_t"`` (df, noncentrality); ``"gamma"`` and
        ``"inverse_gamma"`` (a); ``"generalized_gamma"`` (a, c), which is Gamma(a) to the power
        1/c; ``"f"`` (df1, df2); ``"beta"`` (a, b); ``"correlation"`` (r, n);
        ``"behrens_fisher"`` (se1, se2, df1, df2); ``"truncated_pareto"`` (index, low, high);
        ``"gamma_shape"`` (n times the log of arithmetic over geometric mean, n);
        ``"basu"`` (the slope through the origin, the norm of the given coordinate).
    loc, scale
        `scale` may be negative, but not zero.
    map
        ``"identity"``, ``"exp"`` or ``"tanh"``; or, for a positive argument, ``"log"``,
        ``"sqrt"``, ``"reciprocal"`` or ``"tanh_half_log"``, which is (x - 1) / (x + 1).

    Examples
    --------
    >>> law = Law("t", (4,), loc=1.28, scale=0.968)
    >>> Law.from_json(law.to_json()).ppf([0.025, 0.975]).round(2)
    array([-1.41,  3.97])
    """

    family: str
    shape: tuple[float, ...] = ()
    loc: float = 0.0
    scale: float = 1.0
    map: str = "identity"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(float(value) for value in self.shape))
        object.__setattr__(self, "loc", float(self.loc))
        object.__setattr__(self, "scale", float(self.scale))
        for field, value, known in (("family", self.family, _FAMILIES), ("map", self.map, _MAPS)):
            if value not in known:
                raise FiducialError(f"A law's `{field}` is one of {list(known)}; got {value!r}.")
        if self.scale == 0 or not np.isfinite([*self.shape, self.loc, self.scale]).all():
            raise FiducialError(f"A law needs finite parameters and a nonzero scale; got {self}.")

    def cdf(self, x: ArrayLike) -> Any:
        """P(X <= x)."""
        return self._tail(x, lower=True)

    def sf(self, x: ArrayLike) -> Any:
        """P(X >= x). A point mass counts in both tails, as a p-value needs."""
        return self._tail(x, lower=False)

    def ppf(self, q: ArrayLike) -> Any:
        """The value with probability `q` below it."""
        return self._quantile(q, lower=True)

    def isf(self, q: ArrayLike) -> Any:
        """The value with probability `q` above it."""
        return self._quantile(q, lower=False)

    def to_json(self) -> str:
        """The law as text that `from_json` reads back exactly."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Read what `to_json` wrote."""
        return cls(**json.loads(text))

    @classmethod
    def _column(cls, laws: Sequence[Self]) -> Self:
        """Laws of one family, map and sign of scale, as one law whose parameters are columns."""
        if len(set(laws)) == 1:
            return laws[0]
        loc, scale, *shape = np.array([(w.loc, w.scale, *w.shape) for w in laws]).T[..., None]
        column = copy.copy(laws[0])
        vars(column).update(loc=loc, scale=scale, shape=tuple(shape))
        return column

    @property
    def _increasing(self) -> bool:
        return bool(np.all(self.scale > 0)) == _MAPS[self.map].increasing

    def _tail(self, x: ArrayLike, lower: bool) -> Any:
        family = _FAMILIES[self.family]
        tail = family.cdf if lower == self._increasing else family.sf
        with np.errstate(divide="ignore", over="ignore"):
            standard = (_MAPS[self.map].inverse(np.asarray(x, float)) - self.loc) / self.scale
            return np.asarray(tail(standard, *self.shape))[()]

    def _quantile(self, q: ArrayLike, lower: bool) -> Any:
        family = _FAMILIES[self.family]
        quantile = family.ppf if lower == self._increasing else family.isf
        with np.errstate(divide="ignore", over="ignore"):
            standard = quantile(np.asarray(q, float), *self.shape)
            return np.asarray(_MAPS[self.map].forward(self.loc + self.scale * standard))[()]


def evaluate_each(laws: Sequence[Law], method: str, points: ArrayLike) -> np.ndarray:
    """A method of many laws, with a row of `points` and of results for each."""
    rows = np.broadcast_to(points, (len(laws), np.shape(points)[-1]))
    values, alike = np.empty(rows.shape), defaultdict(list)
    for index, law in enumerate(laws):
        # This one family takes no arrays as its shape.
        alone = law.family == "gamma_shape"
        alike[law if alone else (law.family, law.map, law.scale > 0)].append(index)
    for indices in alike.values():
        values[indices] = getattr(Law._column([laws[i] for i in indices]), method)(rows[indices])
    return values
