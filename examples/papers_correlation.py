"""Taraldsen & Lindqvist's four points: both figures, the two priors, and Basu's example."""

import matplotlib.pyplot as plt
import numpy as np

import numpyro_fiducial as nf

x, y = np.array([773, 777, 284, 519]), np.array([727, 735, 286, 573])
r = np.corrcoef(x, y)[0, 1]

idata = nf.models.correlation().sample(0, x=x, y=y)
law = nf.distributions.Correlation(r, len(x))
print(f"r = {r:.4f}, R² = {r**2:.4f}, fiducial median = {law.icdf(0.5):.5f}")
print("Best action under absolute loss:", nf.decide(idata, "rho", loss="absolute"))
print(nf.interval(idata, "rho", side="lower"))

# The two regressions agree on rho, but not on the scales.
for regress, prior in [("y_on_x", 20), ("x_on_y", 19)]:
    points = nf.models.plane(regress=regress).sample(0, x=x, y=y)
    print(f"\nRegressing {regress}, which is prior {prior}:")
    print(nf.summary(points, ["rho", "sigma_x", "sigma_y"]))

print("\nWith zero means and equal variances:")
standard = {"x": [0.8, -1.3, 0.4, 1.7, -0.6], "y": [0.5, -0.7, 1.4, 1.1, -0.9]}
for label, model in {
    "Basu, given x": nf.models.basu("x"),
    "Basu, given y": nf.models.basu("y"),
    "One unknown variance": nf.models.equal_variance(),
}.items():
    print(f"{label}: {nf.interval(model.sample(0, **standard), 'rho')}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
ends = np.array([250, 800])
left.plot(x, y, "o", ends, np.polyval(np.polyfit(x, y, 1), ends))
left.set(xlabel="x", ylabel="y", title=f"Figure 1: the regression line, R² = {r**2:.2%}")
rho = np.tanh(np.linspace(np.arctanh(0.6), 5, 400))
right.plot(rho, np.exp(law.log_prob(rho)))
right.axvline(law.icdf(0.5), linestyle=":", label="median")
right.set(xlabel="ρ", ylabel="density", title="Figure 2: the fiducial of the correlation")
right.legend()
figure.savefig("papers_correlation.png", dpi=150)
print("\nBoth figures are in papers_correlation.png.")
