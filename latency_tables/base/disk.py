"""Reads users' files, within a limit on their size. `outputs` writes them."""

import mmap
from pathlib import Path

from latency_tables.errors import InputError

Content = bytes | mmap.mmap
"""The bytes of a file, which may be mapped rather than held in memory."""

# Excel's workbooks are zip archives, and its older ones are OLE compound files.
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_start(path: Path, count: int) -> bytes:
    """Returns up to `count` bytes from the start of a file or a pipe."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns the whole of a file or a pipe, or raises InputError if it is over `limit` bytes."""
    size = _known_size(path)
    if size <= limit:
        # A read sets aside as much memory as it asks for, so it asks for no more than it needs.
        content = read_start(path, (size or limit) + 1)
        if len(content) <= limit:
            return content
    raise InputError(f"{path} is over the limit of {limit // 2**20} MB")


def mapped(path: Path, limit: int) -> Content:
    """Returns what `read_bytes` does, but reads only the parts of a file that are looked at."""
    if not 0 < _known_size(path) <= limit:  # A pipe or an empty file cannot be mapped.
        return read_bytes(path, limit)
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path, limit: int) -> str:
    """Returns the text of a UTF-8 file, without its byte order mark if it has one."""
    content = read_bytes(path, limit)
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV, in UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None


def _known_size(path: Path) -> int:
    """Returns the size of a regular file, and zero for a pipe or a path that cannot be reached."""
    try:
        return path.stat().st_size if path.is_file() else 0
    except OSError:
        return 0
