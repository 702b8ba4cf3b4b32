"""Intervals, tests, tables and best actions. All of them read results only."""

from numpyro_fiducial.decisions.actions import Decision, decide
from numpyro_fiducial.decisions.intervals import Interval, interval, pvalue
from numpyro_fiducial.decisions.tables import compare, summary

__all__ = ["Decision", "Interval", "compare", "decide", "interval", "pvalue", "summary"]
