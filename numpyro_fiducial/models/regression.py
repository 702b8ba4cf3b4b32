"""Linear prediction with any noise, real or complex (Taraldsen & Lindqvist, section 3.3)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fiducial import results
from numpyro_fiducial.distributions.laws import Law
from numpyro_fiducial.distributions.standard import is_standard_normal
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import check_between, clean
from numpyro_fiducial.models import ready
from numpyro_fiducial.numerics.arrays import library_of
from numpyro_fiducial.primitives import observe
from numpyro_fiducial.structure.aliases import null_space

COEFFICIENT = "coefficient"
EPSILON = np.finfo(float).eps


def design_matrix(X: Any) -> tuple[Any, dict[str, list[str]]]:
    """`X` as a matrix, and the coords that name the coefficients if it has column names."""
    names = [str(name) for name in getattr(X, "columns", ())]
    X = clean("X", X)
    if np.ndim(X) not in (1, 2):
        raise FiducialError(
            f"`X` has shape {np.shape(X)}. Pass a matrix with one row for each observation."
        )
    return 1.0 * X.reshape(len(X), -1), {COEFFICIENT: names} if names else {}


def aligned(X: Any, idata: Any) -> Any:
    """New rows with their columns in the order of the fit, where both have column names."""
    fitted = results.read_coords(idata).get(COEFFICIENT, np.zeros(0))
    X, coords = design_matrix(X)
    if not coords or fitted.dtype.kind not in "OU" or coords[COEFFICIENT] == list(fitted):
        return X
    names = coords[COEFFICIENT]
    if sorted(names) != sorted(set(fitted)):
        raise FiducialError(
            f"`X` has the columns {names}, but the fit had {fitted.tolist()}. Pass the same ones."
        )
    return X[:, [names.index(name) for name in fitted]]


def _prepare(X: Any, y: Any = None, **censoring: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    X, coords = design_matrix(X)
    y = clean("y", y)
    if np.shape(y) == (len(X), 1):  # as a formula's left-hand side is
        y = y[:, 0]
    if y is not None and np.shape(y) != (len(X),):
        raise FiducialError(
            f"`X` has {len(X)} rows but `y` has shape {np.shape(y)}. Give one value for each row."
        )
    X = _typed_for(y, X)
    return {"X": X, "y": None if y is None else y.astype(X.dtype), **censoring}, coords


def _typed_for(values: Any, X: Any) -> Any:
    """`X` as complex if `values` are: its type is what tells the model that `beta` is."""
    return X + 0j if np.iscomplexobj(values) else X


def _white(name: str, law: dist.Distribution, X: Any) -> Any:
    """Noise of `X`'s type. Complex noise has two independent parts, and the power of one."""
    if not jnp.iscomplexobj(X):
        return numpyro.sample(name, law)
    return (numpyro.sample(f"{name}_re", law) + 1j * numpyro.sample(f"{name}_im", law)) / 2**0.5


def _least_squares(X: Any, y: Any) -> tuple[Any, Any, Any]:
    """The estimate, the norm of the residuals, and R⁻¹ from X = QR."""
    xp, p = library_of(y), X.shape[1]
    triangle = xp.linalg.qr(xp.column_stack([X, y]), mode="r")
    # Elimination does not pivot on a triangular matrix, so this is back substitution.
    solved = xp.linalg.solve(triangle[:p, :p], xp.column_stack([triangle[:p, p], xp.eye(p)]))
    return solved[:, 0], abs(triangle[p:, p]).sum(), solved[:, 1:]


def _whitening(X: Any) -> Any:
    triangle = jnp.linalg.qr(X, mode="r")
    return jax.scipy.linalg.solve_triangular(triangle, jnp.eye(len(triangle), dtype=X.dtype))


def _residual_df(X: Any) -> int:
    return (X.shape[0] - X.shape[1]) * (2 if np.iscomplexobj(X) else 1)


class _Linear(ready.ReadyModel):
    def __init__(self, noise: dist.Distribution, known_sigma: float | None) -> None:
        self.gaussian, self.known_sigma = is_standard_normal(noise), known_sigma

        def unknowns(X: Any) -> tuple[Any, Any]:
            beta = numpyro.param("beta", jnp.zeros(X.shape[1], X.dtype))
            return beta, known_sigma or ready.positive("sigma")

        def linear(
            X: Any,
            y: Any = None,
            *,
            left_censored: Any = None,
            right_censored: Any = None,
            type_ii: bool = False,
        ) -> None:
            beta, sigma = unknowns(X)
            flags = {"left_censored": left_censored, "right_censored": right_censored}
            with numpyro.plate("point", len(X)):
                u = _white("u", noise, X)
                observe("y", X @ beta + sigma * u, obs=y, type_ii=type_ii, **flags)

        def statistics(observed: Mapping[str, Any], X: Any, *_: Any, **__: Any) -> Any:
            if len(null_space(X)[0]) < X.shape[1]:
                return None
            estimate, residual, _ = _least_squares(X, observed["y"])
            return {"estimate": estimate} | ({} if known_sigma else {"residual": residual})

        def reduced(X: Any, *_: Any, **__: Any) -> None:
            beta, sigma = unknowns(X)
            z = _white("z", noise.expand(beta.shape), X)
            observe("estimate", beta + sigma * (_whitening(X) @ z))
            if not known_sigma:
                observe("residual", sigma * jnp.sqrt(numpyro.sample("rss", _rss_law(X))))

        def solve(noise: Any, observed: Any, X: Any, *_: Any, **__: Any) -> dict[str, Any]:
            z = noise["z"] if "z" in noise else (noise["z_re"] + 1j * noise["z_im"]) / 2**0.5
            sigma = known_sigma or observed["residual"] / jnp.sqrt(noise["rss"])
            beta = observed["estimate"] - sigma * (_whitening(X) @ z)
            return {"beta": beta} | ({} if known_sigma else {"sigma": sigma})

        short: Any = {"reduced": (statistics, reduced), "solve": solve} if self.gaussian else {}
        super().__init__(linear, prepare=_prepare, dims={"beta": [COEFFICIENT]}, **short)

    def simulate(  # type: ignore[override]
        self, rng_key: Any, params: Mapping[str, Any], /, X: Any, *args: Any, **kwargs: Any
    ) -> dict[str, np.ndarray]:
        """One data set at the rows of `X`, which is complex if `X` or `beta` is."""
        if isinstance(params, Mapping):
            X = _typed_for(params.get("beta"), design_matrix(X)[0])
        return super().simulate(rng_key, params, X, *args, **kwargs)

    def predict(  # type: ignore[override]
        self, rng_key: Any, idata: Any, /, X: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """New observations at the rows of `X`, whose columns are matched to the fit's by name."""
        X = _typed_for(results.read(idata, "posterior").get("beta"), aligned(X, idata))
        return super().predict(rng_key, idata, X, *args, **kwargs)

    def _declare(self, X: Any, y: Any = None, **censoring: Any) -> Declared:
        if y is None or ready.is_censored(censoring) or not self.gaussian:
            return Declared()
        columns, aliases = null_space(X)
        if not columns:
            return Declared()
        basis = X[:, columns]
        estimate, residual, whitening = _least_squares(basis, y)
        errors, df = np.array([ready.norm(row) for row in whitening]), _residual_df(basis)
        laws: dict[str, Any] = {}
        shape: tuple[int, ...] = ()
        if self.known_sigma:
            family, errors = "normal", errors * self.known_sigma
        elif residual <= 4 * EPSILON * ready.norm(abs(basis) @ abs(estimate)):
            raise FiducialError(
                f"`X`, of rank {len(columns)}, fits all {len(y)} values of `y` perfectly, so they "
                "say nothing about `sigma`. Add observations, or give a known `sigma=`."
            )
        else:
            family, shape, errors = "t", (df,), errors * residual / np.sqrt(df)
            laws["sigma"] = ready.scale_law(residual * np.sqrt(df / (len(y) - len(columns))), df)
        if not np.iscomplexobj(X):
            laws["beta"] = np.full(X.shape[1], None)
            for column, centre, error in zip(columns, estimate, errors, strict=True):
                if not aliases[column].any():
                    laws["beta"][column] = Law(family, shape, centre, error)
        if len(columns) < X.shape[1]:
            return ready.declare(None, laws)
        return ready.declare(ready.kind_of(df, self.known_sigma is None), laws)


def _rss_law(X: Any) -> dist.Distribution:
    return dist.Gamma(_residual_df(X) / 2, 1.0 if jnp.iscomplexobj(X) else 0.5)


@ready.constructor
def linear(noise: dist.Distribution | None = None, sigma: float | None = None) -> ready.ReadyModel:
    """The linear model ``y = X @ beta + sigma * u``.

    The data are `X` and `y`, with `observe`'s censoring arguments. No intercept is added. The
    columns of a DataFrame or a formulaic model matrix name the coefficients. The variables are
    `beta` and, unless it is known, `sigma`.

    `X` may have dependent columns, or more columns than rows. What the data determine then keeps
    its unique answer, and the rest is marked ``"unidentified"``. If `X` or `y` is complex, so is
    `beta`, and u is ``(u_re + 1j * u_im) / sqrt(2)``.

    Parameters
    ----------
    noise
        The law of each u; by default standard normal.
    sigma
        The noise's scale, if it is known.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> idata = nf.models.linear().sample(0, X=[[1, 0], [1, 1], [1, 2], [1, 3]], y=[1, 3, 4, 7])
    >>> nf.interval(idata, "beta").low.round(2)
    array([-1.23,  0.76])
    """
    known = None if sigma is None else check_between("sigma", sigma, 0)
    return _Linear(ready.noise_law(noise), known)
