"""Temporary files, which hold what is too large for the server's memory."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from profiler_server.storage.database import DiskFullError, StorageError


@contextmanager
def scratch_file() -> Iterator[Path]:
    """Lends a path in a private folder, which is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
        yield Path(folder) / "file"


def explain(error: OSError) -> StorageError:
    """Returns the error to give a client when the server could not use a temporary file."""
    # Python looks for a temporary folder by writing to each, and names no file if all are full.
    found_no_folder = isinstance(error, FileNotFoundError) and error.filename is None
    if found_no_folder or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFullError("the server has no room for a temporary file; free some in its TMPDIR")
    return StorageError(f"the server's system refused an operation: {error.strerror or error}")
