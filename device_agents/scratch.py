"""Temporary files, with a clear error when there is no room for them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latency_tables.errors import LatlabError, MeasurementError

_NEARLY_FULL_BYTES = 2**20


def _cannot_write(cause: str | None) -> MeasurementError:
    return MeasurementError(
        f"cannot write a temporary file: {cause}. Free some space, or set TMPDIR to another folder"
    )


def make_folder() -> Path:
    """Makes a temporary folder, which the caller must remove."""
    try:
        return Path(tempfile.mkdtemp(prefix="latlab-"))
    except OSError as error:
        raise _cannot_write(error.strerror) from None


def write(path: Path, content: bytes) -> Path:
    """Writes a temporary file, and returns its path."""
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise _cannot_write(error.strerror) from None
    return path


@contextmanager
def folder() -> Iterator[Path]:
    """Yields a temporary folder, and removes it afterwards.

    A library that runs out of room fails in its own way, or leaves a file cut short. So a failure
    while the disk is full is reported as that.
    """
    path = make_folder()
    try:
        yield path
    except Exception as error:
        if not isinstance(error, LatlabError) and shutil.disk_usage(path).free < _NEARLY_FULL_BYTES:
            raise _cannot_write("No space left on device") from error
        raise
    finally:
        shutil.rmtree(path, ignore_errors=True)
