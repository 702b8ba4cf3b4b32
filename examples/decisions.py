"""Best estimates under several losses, and whether to accept a batch."""

import numpy as np

import numpyro_fiducial as nf

# Fill weights, in grams, of six packs from one batch (made-up data).
weights = [503.1, 498.4, 505.0, 501.6, 499.9, 502.8]
idata = nf.models.normal().sample(0, y=weights)
print(nf.summary(idata), end="\n\n")

# Each loss has its own best estimate of the spread.
for loss in ["squared", "absolute", "relative", "log", nf.losses.pinball(0.9)]:
    print(nf.decide(idata, "sigma", loss), end="\n\n")


# A loss of your own: how far to move the filler. A gram too little costs five times a gram too
# much.
def cost_of_adjusting(mu, adjustment):
    excess = mu + adjustment - 500
    return np.maximum(excess, -5 * excess)


print(nf.decide(idata, "mu", cost_of_adjusting), end="\n\n")


# Listed actions: an underweight batch costs 20 if it is shipped, and refilling any batch costs 1.
def cost_of_batch(mu, action):
    return 20.0 * (mu < 500) if action == "accept" else 1.0


choice = nf.decide(idata, "mu", cost_of_batch, actions=["accept", "reject"])
print(choice)
regret = np.mean(choice.losses["accept"] > choice.losses["reject"])
print(f"Accepting turns out worse than rejecting with probability {regret:.2f}.\n")

# Two packs leave the mean with Cauchy tails, where squared loss has no best action.
try:
    nf.decide(nf.models.normal().sample(0, y=weights[:2]), "mu")
except nf.FiducialError as error:
    print(error)
