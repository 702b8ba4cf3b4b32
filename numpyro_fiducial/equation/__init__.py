"""A NumPyro function read as the equation y = G(θ, u)."""
