"""Measurement uncertainty in the manner of the GUM: an equation over uncertain inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_fiducial.decisions import interval
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.fitting import calls
from numpyro_fiducial.fitting.problem import Declared
from numpyro_fiducial.inputs import check_aligned, clean
from numpyro_fiducial.models import ready
from numpyro_fiducial.models.location import Report, checked_report, observe_report, solve_report
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.primitives import observe

JOINT = "joint"


def _read(name: str, value: Any) -> Any:
    """A constant, or the report of an input as a dict of `mean`, `se` and `df`."""
    if isinstance(value, dist.Distribution):
        raise FiducialError(f"State the law of `{name}` in `measurement(equation, {name}=law)`.")
    value = clean(name, value)
    if isinstance(value, Mapping):
        if value.keys() != {*Report._fields} or any(map(np.ndim, value.values())):
            raise FiducialError(f"The report of `{name}` needs one `mean`, `se` and `df`.")
        report = checked_report(name, None, Report(**value))
    elif np.ndim(value) > 1 or np.asarray(value).dtype.kind not in "iuf":
        raise FiducialError(
            f"`{name}` must be a vector of readings, a dict of `mean`, `se` and `df`, or a number."
        )
    elif np.ndim(value) == 0:
        return float(value)
    else:
        report = checked_report(name, 1.0 * value, Report(None, None, None))
    return {field: float(part) for field, part in report._asdict().items()}


def _read_together(readings: Mapping[str, Any]) -> dict[str, Any]:
    """The means, a factor of their estimated covariance, and its degrees of freedom."""
    check_aligned(readings)
    columns = [np.asarray(clean(name, value)) for name, value in readings.items()]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
        raise FiducialError(f"The joint inputs {list(readings)} need equally many readings.")
    means = np.array([_read(*pair)["mean"] for pair in zip(readings, columns, strict=True)])
    size = len(columns[0])
    factor = np.transpose(np.linalg.qr(np.column_stack(columns) - means, mode="r"))
    return {"mean": means, "factor": factor / np.sqrt(size * (size - 1)), "df": size - 1.0}


class Measurement(ready.ReadyModel):
    """The model of a measurement equation; see `measurement`."""

    def __init__(
        self, equation: Callable[..., Any], joint: Sequence[str], stated: Mapping[str, Any]
    ) -> None:
        self.equation, self.joint, self.stated = equation, list(joint), dict(stated)

        def measurement(**data: Any) -> None:
            for name, value in self._outputs(self._inputs(data)).items():
                numpyro.deterministic(name, value)

        super().__init__(measurement, prepare=self._prepare, solve=self._solve)

    def _prepare(self, *args: Any, **data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if args or data.keys() & self.stated or not data.keys() >= {*self.joint}:
            raise FiducialError(
                f"Pass inputs by name: the joint ones {self.joint}, and any others but those with "
                f"stated laws, {list(self.stated)}."
            )
        try:
            inspect.signature(self.equation).bind(**data, **self.stated)
        except TypeError as error:
            raise FiducialError(f"The inputs do not fit the equation: {error}.") from None
        read = {name: _read(name, value) for name, value in data.items() if name not in self.joint}
        if self.joint:
            read[JOINT] = _read_together({name: data[name] for name in self.joint})
        return read, {}

    def _inputs(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Declare each uncertain input as an unknown, with its own equations."""
        inputs: dict[str, Any] = {}
        for name, given in data.items():
            if name == JOINT:
                inputs |= self._joint_inputs(**given)
            elif isinstance(given, Mapping):
                inputs[name] = numpyro.param(name, 0.0)
                sigma = ready.positive(f"sigma_{name}")
                observe_report(inputs[name], sigma, Report(**given), f"_{name}")
            else:
                inputs[name] = given
        for name, law in self.stated.items():
            inputs[name] = numpyro.param(name, 0.0)
            observe(f"offset_{name}", inputs[name] - numpyro.sample(f"law_{name}", law), obs=0.0)
        return inputs

    def _joint_inputs(self, mean: Any, factor: Any, df: Any) -> dict[str, Any]:
        """One unknown ratio of true to estimated spread makes each linear mix Student's t."""
        inputs = {name: numpyro.param(name, 0.0) for name in self.joint}
        ratio = ready.positive("sigma_joint")
        z = numpyro.sample("z_joint", dist.Normal(0.0, 1.0).expand(factor.shape[1:]))
        chi2 = numpyro.sample("chi2_joint", dist.Chi2(df))
        observe("mean_joint", jnp.stack(list(inputs.values())) + ratio * (factor @ z), obs=mean)
        observe("se_joint", ratio * jnp.sqrt(chi2 / df), obs=1.0)
        return inputs

    def _outputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            outputs = self.equation(**inputs)
        except jax.errors.JAXTypeError as error:
            raise FiducialError(
                "The measurement equation must be written in `jax.numpy`, with `jnp.where` for a "
                f"branch ({type(error).__name__})."
            ) from error
        outputs = dict(outputs) if isinstance(outputs, Mapping) else {"value": outputs}
        for name, value in outputs.items():
            if name in inputs or isinstance(value, tuple | list | None) or jnp.ndim(value):
                raise FiducialError(
                    f"The output `{name}` must be one number, with no input's name. Return a dict "
                    "to give several outputs, or another name."
                )
        return outputs

    def _solve(self, noise: Any, observed: Any, **data: Any) -> dict[str, Any]:
        params = {name: observed[f"offset_{name}"] + noise[f"law_{name}"] for name in self.stated}
        for name, given in data.items():
            if name == JOINT:
                ratio = observed["se_joint"] * jnp.sqrt(given["df"] / noise["chi2_joint"])
                means = observed["mean_joint"] - ratio * (given["factor"] @ noise["z_joint"])
                params |= dict(zip(self.joint, means, strict=True), sigma_joint=ratio)
            elif isinstance(given, Mapping):
                params |= solve_report(noise, observed, given["df"], f"_{name}")
                params[name] = params.pop(f"mu_{name}")
        return params

    def _declare(self, **data: Any) -> Declared:
        laws = {}
        for name, given in data.items():
            if name == JOINT:
                errors = np.linalg.norm(given["factor"], axis=1)
                for own, mean, se in zip(self.joint, given["mean"], errors, strict=True):
                    laws[own] = Report(mean, se, given["df"]).laws()["mu"]
            elif isinstance(given, Mapping):
                laws[name], laws[f"sigma_{name}"] = Report(**given).laws().values()
        return ready.declare(None, laws)

    def _first_order(self, idata: Any) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        """The outputs and their slopes at the estimates; each source's inputs, factor and df."""
        estimates: dict[str, Any] = {}
        sources = []
        for name, given in calls.restore(idata).kwargs.items():
            if name == JOINT:
                estimates |= dict(zip(self.joint, given["mean"], strict=True))
                sources.append((self.joint, given["factor"], float(given["df"])))
            elif isinstance(given, Mapping):
                estimates[name] = given["mean"]
                sources.append(([name], np.reshape(given["se"], (1, 1)), float(given["df"])))
            else:
                estimates[name] = given
        for name, law in self.stated.items():
            estimates[name], spread = _mean_and_spread(name, law)
            sources.append(([name], np.reshape(spread, (1, 1)), np.inf))
        point = {name: np.float64(value) for name, value in estimates.items()}
        evaluate = jax.jit(lambda at: (self._outputs(at), jax.jacfwd(self._outputs)(at)))
        values, slopes = jax.device_get(evaluate(point))
        return values, slopes, sources

    @in_float64
    def budget(self, idata: Any) -> Any:
        """A DataFrame of what each source adds to each output's first-order standard uncertainty.

        The joint inputs are one source. The entries of a column add in quadrature.
        """
        import pandas as pd

        return pd.DataFrame(_contributions(*self._first_order(idata)[1:]))

    @in_float64
    def report(self, idata: Any, level: float = 0.95) -> Any:
        """A DataFrame with a row for each output.

        `value` is the equation at the estimates. `u` and `df` are the GUM's first-order standard
        uncertainty and its Welch-Satterthwaite degrees of freedom. `low` and `high` are the
        fiducial coverage interval, which needs no linearising, with its `mcse` and `guarantee`.
        """
        import pandas as pd

        values, slopes, sources = self._first_order(idata)
        dfs, table = np.array([df for *_, df in sources]), {}
        for name, parts in _contributions(slopes, sources).items():
            sizes, limits = np.array(list(parts.values())), interval(idata, name, level)
            u = ready.norm(sizes)
            with np.errstate(divide="ignore", invalid="ignore"):
                row = {
                    "value": float(values[name]),
                    "u": u,
                    "df": 1 / ((sizes / u) ** 4 @ (1 / dfs)),
                }
            fields = ("low", "high", "mcse", "guarantee")
            table[name] = row | {field: getattr(limits, field) for field in fields}
        return pd.DataFrame.from_dict(table, orient="index")


def _contributions(slopes: Mapping[str, Any], sources: list[Any]) -> dict[str, dict[str, float]]:
    return {
        output: {
            ", ".join(names): ready.norm(np.array([slope[name] for name in names]) @ factor)
            for names, factor, _ in sources
        }
        for output, slope in slopes.items()
    }


def _mean_and_spread(name: str, law: dist.Distribution) -> tuple[float, float]:
    law = jax.tree.map(lambda leaf: np.array(leaf, float), law)
    try:
        moments = float(law.mean), float(law.variance) ** 0.5
    except NotImplementedError:
        moments = np.nan, np.nan
    if not np.isfinite(moments).all():
        raise FiducialError(
            f"The law of `{name}` gives no finite mean and variance, which a first-order budget "
            "needs. Use `nf.interval` and `nf.summary`."
        )
    return moments


@ready.constructor
def measurement(
    equation: Callable[..., Any], /, joint: Sequence[str] = (), **stated: dist.Distribution
) -> Measurement:
    """A measurement equation over repeated readings and inputs with a stated law.

    `.sample` takes by name each input without a stated law: as a vector of normal readings, as a
    dict of a reported `mean`, standard error `se` and `df`, or as a number that is known exactly.
    The variables are the outputs, the uncertain inputs, and `sigma_<input>` for one reading's
    spread. `.report` gives the value, standard uncertainty and coverage interval of each output,
    and `.budget` the share of each source.

    Parameters
    ----------
    equation
        A `jax.numpy` function of the inputs. It returns one number, the variable `value`, or a
        dict of them.
    joint
        Inputs whose readings were taken together, and so may be correlated.
    **stated
        The law of each input that is not measured here (type B), as a NumPyro distribution.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import numpyro_fiducial as nf
    >>> model = nf.models.measurement(lambda V, R: V**2 / R, R=dist.Uniform(49.9, 50.1))
    >>> idata = model.sample(0, V=[10.02, 9.98, 10.01, 10.03])
    >>> model.report(idata)[["value", "u"]].round(4)
            value       u
    value  2.004  0.0049
    """
    if not callable(equation):
        raise FiducialError(f"`equation` must be a function of the inputs; got {equation!r:.60}.")
    if isinstance(joint, str) or len(set(joint) - stated.keys()) != len(joint) or len(joint) == 1:
        raise FiducialError(f"`joint` must list two or more measured inputs; got {joint!r}.")
    for name, law in stated.items():
        if not isinstance(law, dist.Distribution) or law.shape() or law.is_discrete:
            raise FiducialError(
                f"The law of `{name}` must be one continuous NumPyro distribution, such as "
                "`dist.Uniform(-1, 1)`. Pass readings and constants to `.sample`."
            )
    return Measurement(equation, joint, stated)
