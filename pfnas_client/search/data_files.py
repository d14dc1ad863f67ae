"""Notices which of the user's files an accuracy function reads, through Python's audit events."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pfnas_client.results_folder import file_sha256
from pfnas_client.search.user_code import is_users_file

_MAX_FILES = 2000  # Of a large set of images, only the first ones that are read are followed.
_WRITING = os.O_WRONLY | os.O_RDWR

_listeners: list[dict[str, bool]] = []
"""For each watch in progress, the paths that were opened, and whether any opening wrote."""


class DataFiles:
    """The files that a function reads and does not write, each with the hash of its content.

    A file that it writes, such as a log or a cache, is its output and is left out.
    """

    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}
        self.outputs: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Takes note of the files that this process opens in the meantime."""
        _install_hook()
        opened: dict[str, bool] = {}
        began_ns = time.time_ns()
        _listeners.append(opened)
        try:
            yield
        finally:
            _listeners.pop()
            for path, was_written in opened.items():
                self._note(Path(path), was_written, began_ns)

    def _note(self, path: Path, was_written: bool, began_ns: int) -> None:
        if "__pycache__" in path.parts or not is_users_file(path) or not path.is_file():
            return
        # A relative name stays true when the project's folder is moved.
        name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
        # The time shows a file that another process wrote for the function.
        if was_written or began_ns < path.stat().st_mtime_ns <= time.time_ns():
            self.outputs.add(name)
            self.hashes.pop(name, None)
        elif name not in self.hashes and name not in self.outputs and len(self.hashes) < _MAX_FILES:
            self.hashes[name] = file_sha256(path)


@cache
def _install_hook() -> None:
    """Adds the audit hook once, since a hook cannot be removed."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _listeners:
        return
    path, _, flags = arguments
    if isinstance(path, str | bytes | os.PathLike):  # It may also be a file descriptor.
        name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100 - It must not follow links.
        # Modules are hashed from their syntax, so that a new comment is no change.
        if not name.endswith(".py"):
            opened = _listeners[-1]
            opened[name] = opened.get(name, False) or bool(flags & _WRITING)
