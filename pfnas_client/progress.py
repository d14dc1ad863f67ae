"""How long work in this process reports on itself."""

from collections.abc import Callable

ReportProgress = Callable[[float, str], None]
"""Takes the share of the work that is done, from 0 to 1, and a note on what is happening."""


def ignore_progress(share: float, note: str) -> None:
    """Ignores a report of progress."""
