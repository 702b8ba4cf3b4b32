"""Numerical tools that know nothing of models, for NumPy on the host and JAX in a trace."""
