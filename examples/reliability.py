"""Generator fans: Weibull reliability when most units are still running.

Data: hours of service of 70 diesel generator fans, from `genfan` in R's survival package.
"""

import numpy as np

import numpyro_fiducial as nf

failed = [
    450, 1150, 1150, 1600, 2070, 2070, 2080, 3100, 3450, 4600, 6100, 8750,
]  # fmt: skip
running = [
    460, 1560, 1660, 1850, 1850, 1850, 1850, 1850, 2030, 2030, 2030, 2200, 3000, 3000, 3000,
    3000, 3200, 3750, 3750, 4150, 4150, 4150, 4150, 4300, 4300, 4300, 4300, 4850, 4850, 4850,
    4850, 5000, 5000, 5000, 6100, 6100, 6100, 6300, 6450, 6450, 6700, 7450, 7800, 7800, 8100,
    8100, 8200, 8500, 8500, 8500, 8750, 8750, 9400, 9900, 10100, 10100, 10100, 11500,
]  # fmt: skip

hours = np.concatenate([failed, running])
model = nf.models.weibull()
idata = model.sample(0, y=hours, right_censored=np.arange(len(hours)) >= len(failed))
idata = model.derive(idata, b10=nf.quantile(0.1), survives_8000=nf.exceedance(8000))

print("A shape above 1 would mean that fans wear out.")
print(nf.interval(idata, "shape"), end="\n\n")
print("The age by which one fan in ten has failed, and the share that outlasts 8,000 hours.")
print(nf.interval(idata, "b10", side="lower"))
print(nf.interval(idata, "survives_8000", side="lower"))
