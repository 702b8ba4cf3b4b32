"""Runs the README's model against an installed copy, then saves and plots its result."""

import re
import sys
from pathlib import Path

import arviz as az

import numpyro_fiducial as nf

assert Path(nf.__file__).is_relative_to(sys.prefix), f"{nf.__file__} is not an installed copy"

readme = Path(sys.argv[1]).read_text(encoding="utf-8")
namespace = {}
exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], namespace)
idata = namespace["idata"]

idata.to_netcdf("fit.nc")
saved = nf.interval(az.from_netcdf("fit.nc"), "hundred_year")
assert tuple(saved) == tuple(nf.interval(idata, "hundred_year"))
assert saved.guarantee == "exact"
print(nf.summary(idata))

nf.plot_density(idata, "hundred_year").figure.savefig("density.png")
az.plot_trace(idata)
