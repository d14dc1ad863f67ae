"""Spaces and latency tables. Importing this, and loading a table, needs NumPy alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latency_tables.adapters import cost_matrix
    from latency_tables.errors import LatlabError
    from latency_tables.kernels.table import KernelTable
    from latency_tables.models.files import read_model
    from latency_tables.spaces.files import get_space
    from latency_tables.spaces.space import Arch, Space
    from latency_tables.table import Prediction, Table
    from latency_tables.table_file import load_table, save_table

__all__ = [
    "Arch",
    "KernelTable",
    "LatlabError",
    "Prediction",
    "Space",
    "Table",
    "cost_matrix",
    "get_space",
    "load_table",
    "read_model",
    "save_table",
]

_HOMES = (
    "errors", "spaces.space", "table", "table_file", "spaces.files", "adapters", "models.files",
    "kernels.table",
)  # fmt: skip


def __getattr__(name: str) -> Any:
    # On first use, so that `latlab --help` does not wait for NumPy.
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{home}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
