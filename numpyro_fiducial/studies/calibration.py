"""How often limits cover the truth."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from numpyro_fiducial.decisions.intervals import Quantiles, one_sided_pvalues, tail_probability
from numpyro_fiducial.decisions.montecarlo import Sorted
from numpyro_fiducial.distributions.laws import evaluate_each
from numpyro_fiducial.errors import FiducialError
from numpyro_fiducial.inputs import check_probability
from numpyro_fiducial.limits import MAX_RESULT_VALUES, check_limit
from numpyro_fiducial.model import FiducialModel
from numpyro_fiducial.numerics.settings import in_float64
from numpyro_fiducial.studies.experiment import Experiment, Trial, named_methods, with_first_fit
from numpyro_fiducial.studies.quantities import Quantities
from numpyro_fiducial.studies.rivals import Limits, resolve

SIDES = ("both", "lower", "upper")


@in_float64
def coverage(
    model: FiducialModel,
    rng_key: Any,
    truth: Any,
    *args: Any,
    num_datasets: int = 2000,
    levels: Sequence[float] = (0.9, 0.95),
    quantities: Any = None,
    rivals: Any = None,
    num_samples: int = 500,
    num_chains: int = 2,
    chunk_size: int | None = None,
    progress_bar: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Simulate data sets at a truth, fit each, and count how often the limits cover it.

    Parameters
    ----------
    model, rng_key
        A `FiducialModel`, and a JAX key or an int.
    truth
        A dict of the unknowns' values; or a function ``key -> (params, data)``, where `data`
        holds the observed values, censoring masks and any other model arguments by name; or a
        list of these.
    *args, **kwargs
        Go to the model, as in `.sample`. Observed values give only a shape.
    num_datasets
        The number of data sets for each truth.
    levels
        The nominal levels, each used for an interval and for both one-sided limits.
    quantities
        A list of variable names, or a dict from a name to a function of one draw's variables,
        `nf.quantile` or `nf.exceedance`. By default, every identified variable.
    rivals
        Other methods for the same data sets, as a list or a dict by name: ``"wald"``,
        ``"bootstrap"``, ``"flat"``, or a function ``(data, level) -> {quantity: (low, high)}``
        that gives equal-tailed intervals.
    num_samples, num_chains
        The draws for each data set.
    chunk_size
        How many data sets are held at a time. It does not change the answer.
    progress_bar
        By default, long work shows one on a terminal or in a notebook.

    Returns
    -------
    xarray.Dataset
        `coverage` and its `mcse`, by `method`, `quantity`, `level` and `side`; the median `width`;
        each data set's `low`, `high`, `true_value`, and `cdf` at that value; the p-value
        `uniformity` of those; each quantity's `guarantee`; the number of fits that `failed`, and
        each one's `failure`. A failed fit counts as not covering. A list of truths adds the
        dimension `truth`. Select a method by a dict, as in ``.sel({"method": "wald"})``, because
        `sel` has a keyword of that name.

    Examples
    --------
    >>> import numpyro_fiducial as nf
    >>> truth = {"mu": 0.0, "sigma": 1.0}
    >>> study = nf.coverage(nf.models.normal(), 0, truth, size=5, num_datasets=200)
    >>> study.coverage.dims
    ('method', 'quantity', 'level', 'side')
    """
    levels = [check_probability("levels", level) for level in np.ravel(np.array(levels, object))]
    if not levels:
        raise FiducialError("`levels` is empty. Give at least one, such as 0.95.")
    levels = list(dict.fromkeys(levels))
    tails = np.array([tail_probability(x, side) for x in levels for side in SIDES[:2]])
    methods = {name: resolve(rival) for name, rival in named_methods("rivals", rivals).items()}
    sizes = num_datasets, num_samples, num_chains, chunk_size
    experiment = Experiment(model, rng_key, truth, args, kwargs, *sizes, progress_bar)

    def study(chunks: Iterator[list[Trial]]) -> Any:
        first, chunks = with_first_fit(chunks)
        wanted = Quantities(quantities, first, experiment.result(first))
        size = 12 * len(levels) * len(wanted.labels) * (1 + len(methods)) * experiment.num_datasets
        remedy = "Name fewer `quantities`, or lower `num_datasets`."
        check_limit("limits", size * len(experiment.truths), MAX_RESULT_VALUES, remedy)
        others = {name: rival(experiment, wanted, first, tails) for name, rival in methods.items()}
        truths: list[np.ndarray] = []
        found: dict[str, list[Limits]] = {name: [] for name in ("fiducial", *others)}
        censored = first.bound.data.status is not None
        for chunk in chunks:
            # A scheme may leave the first data set uncensored, and its guarantees too strong.
            for trial in chunk:
                if trial.done and not censored and trial.bound.data.status is not None:
                    censored, idata = True, experiment.result(trial)
                    wanted.guarantees = Quantities(quantities, trial, idata).guarantees
            truths.extend(true := wanted.truths(chunk))
            found["fiducial"] += _fiducial(experiment, wanted, chunk, true, tails)
            for name, rival in others.items():
                found[name] += rival(chunk, true)
        return _report(found, np.transpose(truths), wanted, levels)

    return experiment.run(study)


def _fiducial(
    experiment: Experiment,
    wanted: Quantities,
    chunk: Sequence[Trial],
    truths: np.ndarray,
    tails: np.ndarray,
) -> list[Limits]:
    found = [Limits.failed(truths.shape[1], tails, trial.failure) for trial in chunk]
    if fitted := [index for index, trial in enumerate(chunk) if trial.done]:
        elements = wanted.elements([experiment.groups(chunk[index]) for index in fitted])
        ends, cdf = _read(elements.ravel(), truths[fitted].ravel(), tails)
        ends, cdf = ends.reshape(*elements.shape, -1, 2), cdf.reshape(elements.shape)
        for row, index in enumerate(fitted):
            found[index] = Limits(ends[row], cdf[row])
    return found


def _read(elements: np.ndarray, truths: np.ndarray, tails: np.ndarray) -> tuple[Any, Any]:
    """The limits of `interval` by element, tail and end, without the cost of their errors; and
    the CDF at the truth, which is halfway between the ends of a set or of an atom.
    """
    ends, pvalues = np.empty((len(elements), len(tails), 2)), np.empty((len(elements), 2))
    known = np.array([element.laws is not None for element in elements])
    for end, (quantile, tail) in enumerate([("ppf", "cdf"), ("isf", "sf")]):
        laws = [element.laws[end] for element in elements[known]]
        ends[known, :, end] = evaluate_each(laws, quantile, tails)
        pvalues[known, end] = evaluate_each(laws, tail, truths[known, None])[:, 0]
    if not known.all():
        for tail in tails:
            Quantiles(elements[~known][0]).limit(tail, 0)  # which refuses a tail too far out
    for index, element in enumerate(elements):
        if not known[index]:
            low = high = Sorted(element.draws, element.label)
            if element.bounds is not None:
                low, high = (Sorted(element.bounds[..., end], element.label) for end in (0, 1))
            ends[index] = [(low.quantile(tail), high.quantile(1 - tail)) for tail in tails]
            pvalues[index] = one_sided_pvalues(element, truths[index])
        if element.edges is not None:
            boundary, pvalue = element.edges.T
            stands_in = (tails[:, None] < pvalue) & ~np.isnan(boundary)
            ends[index] = np.where(stands_in, boundary, ends[index])
    return ends, (pvalues[:, 0] + 1 - pvalues[:, 1]) / 2


def _report(
    found: Mapping[str, Sequence[Limits]],
    truths: np.ndarray,
    wanted: Quantities,
    levels: Sequence[float],
) -> Any:
    import xarray as xr

    def gathered(field: str) -> np.ndarray:
        rows = [[getattr(limits, field) for limits in method] for method in found.values()]
        return np.moveaxis(np.array(rows), 1, -1)

    ends, cdf, failure = gathered("ends"), gathered("cdf"), gathered("failure")
    # Both one-sided limits leave out the same tail.
    ends = ends.reshape(*ends.shape[:2], len(levels), 2, 2, -1)[:, :, :, [0, 1, 1]]
    low, high = ends[..., 0, :], ends[..., 1, :]
    low[:, :, :, 2] = np.where(np.isnan(low[:, :, :, 2]), np.nan, -np.inf)
    high[:, :, :, 1] = np.where(np.isnan(high[:, :, :, 1]), np.nan, np.inf)
    true = truths[:, None, None]
    share = ((low <= true) & (true <= high)).mean(axis=-1)
    # A rival need not give limits for every quantity.
    silent = np.isnan(low).all(axis=-1) & (failure == "").any(axis=-1)[:, None, None, None]
    share = np.where(silent, np.nan, share)
    with np.errstate(invalid="ignore"):
        widths = high[:, :, :, 0] - low[:, :, :, 0]
    dims = ("method", "quantity", "level", "side", "dataset")
    return xr.Dataset(
        {
            "coverage": (dims[:4], share),
            "mcse": (dims[:4], np.sqrt(share * (1 - share) / truths.shape[1])),
            "width": (dims[:3], _over_fits(np.median, widths)),
            "failed": ("method", (failure != "").sum(axis=-1)),
            "guarantee": ("quantity", wanted.guarantees),
            "uniformity": (dims[:2], _over_fits(_uniformity, cdf)),
            "low": (dims, low),
            "high": (dims, high),
            "cdf": (("method", "quantity", "dataset"), cdf),
            "true_value": (("quantity", "dataset"), truths),
            "failure": (("method", "dataset"), failure.astype(object)),
        },
        {
            "method": list(found),
            "quantity": wanted.labels,
            "level": levels,
            "side": list(SIDES),
            "dataset": np.arange(truths.shape[1]),
        },
    )


def _over_fits(statistic: Any, values: np.ndarray) -> np.ndarray:
    def of_row(row: np.ndarray) -> float:
        return np.nan if np.isnan(row).all() else float(statistic(row[~np.isnan(row)]))

    return np.apply_along_axis(of_row, -1, values)


def _uniformity(values: np.ndarray) -> float:
    from scipy import stats

    return float(stats.kstest(values, "uniform").pvalue)
