"""Failure as a value, which compiled code can return, and the error that it becomes."""

from enum import IntEnum
from typing import Any

from numpyro_fiducial.equation.core import Equation
from numpyro_fiducial.errors import FiducialError


class Status(IntEnum):
    """The outcome of a fit's checks on itself."""

    OK = 0
    NO_FIT = 1
    IMPOSSIBLE = 2
    IMPROPER = 3
    POOR_MIXING = 4
    NO_SOLUTION = 5
    NOT_UNIQUE = 6
    NOT_REPRODUCED = 7
    MANY_PEAKS = 8


MESSAGES = {
    Status.NO_FIT: "No values of the unknowns were found at which the equation can be solved for "
    "its noise. Check that the model can produce these data, or give a nearer first guess.",
    Status.IMPOSSIBLE: "The model cannot produce these data: they need noise outside its support "
    "at all values of the unknowns that were searched. Check the data and the noise law.",
    Status.IMPROPER: "No fiducial exists for these data, as its density has infinite mass: the "
    "data are constant, fit perfectly, have too many ties, or are censored so that an unknown "
    "is unbounded. Add observations, or read rounded values as intervals.",
    Status.POOR_MIXING: "The sampler failed its checks of R-hat, tail ESS or the tail of its "
    "weights, after all its fallbacks. The data may not determine every unknown; this error's "
    "`draws` show how. Constrain or remove such unknowns, or add observations.",
    Status.NO_SOLUTION: "The equation has no solution for almost any draw of the noise. Check "
    "that the model can produce these data, and that they are not constant.",
    Status.NOT_UNIQUE: "The equation has several solutions for one draw of the noise, so its "
    "fiducial is not defined. Constrain the unknowns to leave one, as `constraints.positive` "
    "does for a scale.",
    Status.NOT_REPRODUCED: "Some draws do not reproduce the data when put back into the "
    "equation. It must be one-to-one in its noise, and any `solve=` must solve it.",
    Status.MANY_PEAKS: "The fiducial has more separate peaks than can be found, perhaps endlessly "
    "many, as a phase does. Constrain the unknowns to one period or one labelling.",
}


def failure(equation: Equation, status: int, draws: dict[str, Any] | None = None) -> FiducialError:
    """The error for a status other than OK."""
    subject = f"Site(s) {equation.site_names}, unknown(s) {equation.unknown_names}"
    return FiducialError(f"{subject}: {MESSAGES[Status(int(status))]}", draws=draws)
