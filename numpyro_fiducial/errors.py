"""What the library raises and warns."""

from typing import Any


class FiducialError(ValueError):
    """A model, data set or request for which no correct answer can be given.

    Attributes
    ----------
    draws
        When a sampler fails its own checks, its last draws by variable name; otherwise None.
    """

    def __init__(self, message: str, *, draws: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.draws = draws


class FiducialWarning(UserWarning):
    """A correct result with a feature that is easy to overlook."""
