"""One measurement at a time on a machine or phone, whichever agent asks."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from latency_tables.base.identifiers import digest

_POLL_S = 0.005


@contextmanager
def exclusive(hardware: str) -> Iterator[None]:
    # Not TMPDIR, which differs between users.
    shared = "/tmp" if os.name == "posix" else tempfile.gettempdir()
    stem = Path(os.environ.get("LATLAB_LOCK_DIR", shared)) / f"latlab-{digest(hardware)}"
    lock = FileLock(f"{stem}.lock", mode=0o666)
    # Waiting behind a second lock stops one busy agent from taking every turn.
    with FileLock(f"{stem}.next", mode=0o666).acquire(poll_interval=_POLL_S):
        lock.acquire(poll_interval=_POLL_S)
    try:
        yield
    finally:
        lock.release()
