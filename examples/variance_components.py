"""Dyestuff: how much of the variation in yield lies between batches?

Data: five yields from each of six batches, as `Dyestuff` in R's lme4 package.
"""

import pandas as pd

import numpyro_fiducial as nf

yields = {
    "A": [1545, 1440, 1440, 1520, 1580],
    "B": [1540, 1555, 1490, 1560, 1495],
    "C": [1595, 1550, 1605, 1510, 1560],
    "D": [1445, 1440, 1595, 1465, 1545],
    "E": [1595, 1630, 1515, 1635, 1625],
    "F": [1520, 1455, 1450, 1480, 1445],
}
frame = pd.DataFrame(yields).melt(var_name="batch", value_name="grams")

model = nf.models.random_effects()
idata = model.sample(0, group=frame.batch, y=frame.grams)
print(nf.summary(idata), end="\n\n")

print("The same batches as reported results, each with its own precision.")
batches = frame.groupby("batch").grams
reported = model.sample(0, mean=batches.mean(), se=batches.sem(), df=batches.size() - 1)
print(nf.summary(reported, var_names=["mu", "sigma_between"]))
