"""The fiducial action is the best equivariant rule (Taraldsen & Lindqvist, Theorem 5).

Five values are uniform between θ/2 and 3θ/2. Under relative loss every rule below has a risk that
does not depend on θ: 0.0098 for the fiducial action, 0.0119 for the midrange, and 0.0212 for
maximum likelihood.
"""

import numpyro_fiducial as nf

study = nf.frequentist_risk(
    nf.models.scaled_uniform(0.5),
    0,
    [{"theta": 1.0}, {"theta": 1000.0}],
    size=5,
    var="theta",
    loss="relative",
    rules={
        "midrange": lambda data: (data["y"].min() + data["y"].max()) / 2,
        "maximum likelihood": lambda data: data["y"].max() / 1.5,
    },
    num_datasets=500,
)
print(study[["risk", "mcse", "excess", "excess_mcse"]].to_dataframe().round(4))
