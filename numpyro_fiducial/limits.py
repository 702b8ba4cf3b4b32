"""The sizes beyond which a call is refused before it allocates."""

from numpyro_fiducial.errors import FiducialError

MAX_OBSERVATIONS = 10_000_000
MAX_UNKNOWNS = 1_000
MAX_DESIGN_ENTRIES = 100_000_000
MAX_DENSE_NOISE = 2_000
MAX_RESULT_VALUES = 500_000_000


def check_limit(what: str, size: int, limit: int, remedy: str = "Reduce the problem.") -> None:
    """Raise if `size` is beyond `limit`."""
    if size > limit:
        raise FiducialError(f"This needs {size:,} {what}; the limit is {limit:,}. {remedy}")
