"""The lock that allows one measurement at a time on a machine or phone, whichever agent asks."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path

from latency_tables.base.identifiers import digest
from latency_tables.errors import DeviceUnavailableError, MeasurementError

_POLL_S = 0.005
_ANYONE_MAY_OPEN = 0o666

_Release = Callable[[], None]


class MachineBusyError(DeviceUnavailableError):
    """Another process held the machine's lock for longer than we would wait."""


@contextmanager
def exclusive(machine: str, patience_s: float | None = None) -> Iterator[None]:
    """Holds a machine's lock, which the system frees if this process dies.

    It raises MachineBusyError after waiting for `patience_s`, and never if that is None.
    """
    # TMPDIR differs between users, so it will not do.
    shared_folder = tempfile.gettempdir() if sys.platform == "win32" else "/tmp"
    folder = Path(os.environ.get("LATLAB_LOCK_DIR", shared_folder))
    lock_file = folder / f"latlab-{digest(machine)}.lock"
    deadline_s = time.monotonic() + (inf if patience_s is None else patience_s)
    busy = MachineBusyError(f"another latlab process is measuring on {machine} ({lock_file})")
    with ExitStack() as held:
        # Whoever is next holds a second lock, which stops a busy agent from taking every turn.
        with _locked(lock_file.with_suffix(".next"), deadline_s, busy):
            held.enter_context(_locked(lock_file, deadline_s, busy))
        yield


@contextmanager
def _locked(path: Path, deadline_s: float, busy: MachineBusyError) -> Iterator[None]:
    """Holds the lock on one file, or raises `busy` if it is not free by the deadline."""
    while True:
        try:
            release = _try_to_lock(path)
        except OSError as error:
            raise MeasurementError(
                f"cannot use the lock file {path}: {error.strerror}. Set LATLAB_LOCK_DIR to a "
                "folder that everyone who measures here can write to"
            ) from None
        if release:
            break
        if time.monotonic() > deadline_s:
            raise busy
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        release()


if sys.platform == "win32":
    import filelock

    def _try_to_lock(path: Path) -> _Release | None:
        """Locks a file and returns the call that frees it, or returns None if it is locked."""
        lock = filelock.FileLock(path)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return None
        return lock.release

else:
    import fcntl

    def _try_to_lock(path: Path) -> _Release | None:
        """Locks a file and returns the call that frees it, or returns None if it is locked."""
        descriptor = _open_for_any_user(path)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        return lambda: os.close(descriptor)

    def _open_for_any_user(path: Path) -> int:
        """Opens a lock file that may be another user's, which filelock refuses to do.

        In a sticky folder such as /tmp, Linux can refuse O_CREAT on another user's file whatever
        its mode. So an existing file is opened without it. The file is never written.
        """
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            descriptor = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_EXCL, _ANYONE_MAY_OPEN)
        except FileExistsError:
            # NFS locks only a file that is open for writing. Other systems do not mind.
            access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
            return os.open(path, flags | access)
        os.fchmod(descriptor, _ANYONE_MAY_OPEN)  # The umask may have narrowed it.
        return descriptor
