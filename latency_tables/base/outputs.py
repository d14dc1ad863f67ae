"""The one way to write a file that belongs to the user.

latlab replaces an existing file only if that file is its own earlier output of the same kind, or
if the user has passed --force. It never replaces an input, and it never leaves half a file.
"""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from latency_tables.errors import InputError

_SQLITE_SIGNATURE = b"SQLite format 3\0"


class FileKind(NamedTuple):
    """One kind of file that latlab writes."""

    name: str
    """How a message refers to such a file, as in "a measured block table"."""
    recognises: Callable[[Path], bool]
    """Says whether an existing file is latlab's own output of this kind. It does not raise."""


def require_replaceable(
    path: Path, kind: FileKind, *, force: bool = False, inputs: Iterable[Path] = ()
) -> None:
    """Raises an InputError unless `write_file` may write to the path.

    A command calls this before its long work, and names every file that it reads as `inputs`.
    """
    try:
        _require_writable_place(path)
        if _is_database(path):
            raise InputError(f"{path} is a database, or part of one, which latlab never overwrites")
        if not path.is_file():
            return
        for source in inputs:
            if source.exists() and source.samefile(path):
                raise InputError(f"writing {path} would overwrite the input {source}")
        if force:
            return
        # The mode is consulted as well, because root may write to any file.
        if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise InputError(f"{path} is read-only; choose another name, or add --force")
        if path.stat().st_size and not kind.recognises(path):
            raise InputError(
                f"{path} exists, and is not {kind.name} that latlab wrote; "
                "choose another name, or add --force to overwrite it"
            )
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_file(path: Path, content: bytes, kind: FileKind, *, force: bool = False) -> None:
    """Writes a file whole or not at all. A file that it replaces keeps its permissions."""
    require_replaceable(path, kind, force=force)
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
            path.write_bytes(content)
        else:
            _replace_atomically(path.resolve(), content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def make_folder(path: Path) -> None:
    """Makes a folder and its parents, unless it exists."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def _require_writable_place(path: Path) -> None:
    """Raises an InputError unless a file can be written at this path."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    is_stream = path.exists() and not path.is_file()
    folder = path.resolve().parent if path.is_symlink() and not is_stream else path.parent
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(path if is_stream else folder, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def _is_database(path: Path) -> bool:
    """Says whether a path is an SQLite file, or the name of the log that one keeps beside it."""
    main_file = Path(re.sub(r"-(wal|shm|journal)$", "", str(path.resolve())))
    if not main_file.is_file():
        return False
    with main_file.open("rb") as file:
        return file.read(len(_SQLITE_SIGNATURE)) == _SQLITE_SIGNATURE


def _replace_atomically(path: Path, content: bytes) -> None:
    """Writes a draft beside the path, and then renames it."""
    draft = path.with_name(f".latlab-{secrets.token_hex(4)}")
    replaces = path.exists()
    try:
        # The draft of a private file is private from the start.
        draft.touch(0o600 if replaces else 0o666, exist_ok=False)
        draft.write_bytes(content)
        if replaces:
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
