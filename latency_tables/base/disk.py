"""Reading users' files within a limit, and writing files whole or not at all."""

import mmap
import os
import secrets
from pathlib import Path

from latency_tables.errors import InputError

Content = bytes | mmap.mmap


def read_start(path: Path, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    size = path.stat().st_size if os.path.isfile(path) else 0  # noqa: PTH113 - it never raises
    content = b"" if size > limit else read_start(path, (size or limit) + 1)
    if max(size, len(content)) > limit:
        raise InputError(f"{path} is over the limit of {limit // 2**20} MB")
    return content


def mapped(path: Path, limit: int) -> Content:
    """As `read_bytes`, but only the parts that are looked at are read."""
    if not (read_start(path, 1) if path.is_file() else None) or path.stat().st_size > limit:
        return read_bytes(path, limit)
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_text(path: Path, limit: int) -> str:
    if (content := read_bytes(path, limit)).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV, in UTF-8")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None


def require_writable(path: Path) -> None:
    """For a command to call before its long work, not after."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.is_char_device() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def write_whole(path: Path, content: bytes) -> None:
    require_writable(path)
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".latlab-{secrets.token_hex(4)}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
