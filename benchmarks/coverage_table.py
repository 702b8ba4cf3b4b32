"""Coverage of the approximate 95% limits of the applied models, as a Markdown table.

`python -m benchmarks.coverage_table [--datasets N] [model ...]`
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numpyro_fiducial as nf

SIZES = (5, 10, 30)


class Study(NamedTuple):
    """A model's quantities; its truths by label, and its arguments, at each size."""

    model: nf.FiducialModel
    quantities: Any
    truths: Callable[[int], dict[str, dict[str, Any]]]
    arguments: Callable[[int], dict[str, Any]] = lambda n: {"size": n}
    share: float = 1.0  # of the data sets; a chain costs far more than pivots


def varying(name: str, values: tuple[float, ...], **others: float) -> Any:
    """Truths that differ in one unknown."""
    return lambda n: {f"{name} {value:g}": {name: value, **others} for value in values}


def precisions(n: int) -> dict[str, dict[str, Any]]:
    """Laboratories that are alike, or whose spreads differ tenfold."""
    sigmas = {"equal": np.ones(n), "tenfold": np.geomspace(0.3, 3, n)}
    return {label: {"mu": 0.0, "sigma": sigma} for label, sigma in sigmas.items()}


def extremes(model: nf.FiducialModel, **others: float) -> Study:
    """The shape, and the level that one value in a hundred exceeds."""
    quantities = {"tail shape": lambda p: p["shape"], "99% point": nf.quantile(0.99)}
    return Study(model, quantities, varying("shape", (-0.2, 0.2), scale=1, **others), share=1 / 6)


models, between = nf.models, varying("sigma_between", (0.1, 0.5, 2), mu=0, sigma=1)
STUDIES = {
    "gamma": Study(models.gamma(), ["expectation", "scale"], varying("shape", (0.5, 5), scale=1)),
    "lognormal": Study(models.lognormal(), ["expectation"], varying("sigma", (0.5, 1, 2), mu=0)),
    "common_mean": Study(models.common_mean(), ["mu"], precisions, lambda n: {"df": [2.0] * n}),
    "random_effects": Study(
        models.random_effects(),
        ["mu", "sigma_between", "icc"],
        between,
        lambda n: {"group": np.repeat(range(n), np.resize([2, 3, 8], n))},
    ),
    "reported": Study(
        models.random_effects(), ["mu", "sigma_between"], between, lambda n: {"df": [2.0] * n}
    ),
    "weibull": Study(
        models.weibull(), ["expectation"], varying("shape", (0.7, 3), scale=1), share=0.5
    ),
    "gpd": extremes(models.gpd(0.0)),
    "gev": extremes(models.gev(), loc=0),
}


def print_rows(name: str, num_datasets: int) -> None:
    """One row for each quantity and truth, with lower / upper coverage at each size."""
    study, cells = STUDIES[name], {}
    count = round(num_datasets * study.share)
    for n in SIZES:
        truths = study.truths(n)
        options = {"num_datasets": count, "levels": [0.95], "quantities": study.quantities}
        result = nf.coverage(study.model, n, [*truths.values()], **options, **study.arguments(n))
        for index, label in enumerate(truths):
            own = result.isel(truth=index).sel({"method": "fiducial", "level": 0.95})
            failed = f" ({int(own.failed)} failed)" if own.failed else ""
            for quantity in study.quantities:
                shares = own.coverage.sel(quantity=quantity, side=["lower", "upper"]).values
                text = " / ".join(f"{100 * share:.1f}" for share in shares)
                cells.setdefault((quantity, label), []).append(text + failed)
    for key, texts in sorted(cells.items()):
        print("|", " | ".join([name, *key, str(count), *texts]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(STUDIES)}; all by default")
    parser.add_argument("--datasets", type=int, default=600)
    chosen = parser.parse_args()
    print("| Model | Quantity | Truth | Data sets |", *(f"n = {n} |" for n in SIZES))
    print("|---" * (4 + len(SIZES)) + "|")
    for model_name in chosen.models or STUDIES:
        print_rows(model_name, chosen.datasets)
