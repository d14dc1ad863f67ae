"""The folder in which latlab keeps its own database and downloads."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from latency_tables.errors import InputError

_OWNER_ONLY = 0o700


def home() -> Path:
    """Returns the folder, which is LATLAB_HOME or else ~/.latlab, and makes it if need be.

    It holds uploaded models, so it is closed to other users, even if it existed before.
    """
    folder = Path(os.environ.get("LATLAB_HOME") or "~/.latlab").expanduser()
    try:
        folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        mode = folder.stat().st_mode
    except OSError as error:
        raise InputError(
            f"cannot make latlab's folder {folder}: {error.strerror}; LATLAB_HOME chooses another"
        ) from None
    # A folder with the sticky bit, such as /tmp, belongs to everyone and has to stay open.
    if mode & (stat.S_IRWXG | stat.S_IRWXO) and not mode & stat.S_ISVTX:
        with suppress(OSError):  # Only its owner can close a folder.
            folder.chmod(mode & _OWNER_ONLY)
    return folder


def default_database() -> str:
    """Returns the path of the database that is used where none is named."""
    return str(home() / "latlab.db")
