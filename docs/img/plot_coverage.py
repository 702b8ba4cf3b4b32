"""Measures and draws the README's picture. Run it as `python docs/img/plot_coverage.py`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import numpyro_fiducial as nf

HERE = Path(__file__).parent
SIZES = [6, 8, 12, 20, 40]
NUM_DATASETS = 2000
STYLES = {
    "fiducial": ("this library", "#0072b2", "o"),
    "wald": ("Wald", "#d55e00", "s"),
    "bootstrap": ("bootstrap", "#009e73", "^"),
}


def readme_model():
    readme, namespace = (HERE.parents[1] / "README.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], namespace)
    return nf.FiducialModel(namespace["floods"])


def measure(model):
    """The coverage of the 95% interval for the hundred-year flood, by sample size and method."""
    studies = [
        nf.coverage(
            model,
            size,
            {"mu": 3.3, "sigma": 0.6},
            np.zeros(size),
            num_datasets=NUM_DATASETS,
            levels=[0.95],
            quantities=["hundred_year"],
            rivals=["wald", "bootstrap"],
        )[["coverage", "mcse", "failed"]]
        for size in SIZES
    ]
    return xr.concat(studies, "size").assign_coords(size=SIZES).sel(side="both").squeeze(drop=True)


def draw(study):
    figure, ax = plt.subplots(figsize=(6.4, 3.1), layout="constrained")
    ax.axhline(95, color="0.4", linestyle="--", linewidth=1)
    for method, (label, color, marker) in STYLES.items():
        percent = 100 * study.sel({"method": method})
        ax.errorbar(
            SIZES, percent.coverage, 2 * percent.mcse, color=color, marker=marker, label=label
        )
    ax.set(xscale="log", xlabel="years of data", ylabel="intervals that hold the truth")
    ax.set_title("95% intervals for the hundred-year flood", loc="left")
    ax.set_xticks(SIZES, map(str, SIZES))
    ax.minorticks_off()
    ax.yaxis.set_major_formatter("{x:.0f}%")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, loc="lower right")
    return figure


if __name__ == "__main__":
    study = measure(readme_model())
    print(study.drop_vars("side").to_dataframe())
    draw(study).savefig(HERE / "coverage.png", dpi=130)
