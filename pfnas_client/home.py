"""Where latlab keeps its own database and downloads."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.environ.get("LATLAB_HOME") or "~/.latlab").expanduser()


def default_database() -> str:
    return str(home() / "latlab.db")
