"""The progress bar of long work."""

from typing import Any

from tqdm.auto import tqdm


def progress(total: float, progress_bar: bool | None, **layout: Any) -> tqdm:
    """By default it appears after a second, on a terminal or in a notebook, and never in a log."""
    hidden = None if progress_bar is None else not progress_bar
    delay = 0.0 if progress_bar else 1.0
    return tqdm(total=total, disable=hidden, delay=delay, leave=False, **layout)
