"""Exact laws, as NumPyro distributions with `cdf` and `icdf`."""
