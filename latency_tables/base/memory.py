"""A ceiling on this process's memory, for while it handles a file from someone else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def memory_limit(more_bytes: int | None) -> Iterator[None]:
    """On top of what it has now. Only Linux enforces one."""
    if more_bytes is None or sys.platform != "linux":
        yield
        return
    import resource

    import psutil

    before = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = psutil.Process().memory_info().data + more_bytes
    if before[0] == resource.RLIM_INFINITY or wanted < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
