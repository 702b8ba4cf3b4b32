"""Solve the equation for its noise numerically, where no closed form applies."""
