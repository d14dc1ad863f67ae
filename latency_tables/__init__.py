"""Spaces and latency tables. Importing this, and loading a table, needs NumPy alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latency_tables.errors import LatlabError
    from latency_tables.exchange.cost_matrix import cost_matrix
    from latency_tables.models.loading import read_model
    from latency_tables.spaces.loading import get_space
    from latency_tables.spaces.space import Arch, Space
    from latency_tables.tables.block_table import Table
    from latency_tables.tables.file import load_table, save_table
    from latency_tables.tables.interface import LatencyTable, Prediction
    from latency_tables.tables.kernel_table import KernelTable

__all__ = [
    "Arch",
    "KernelTable",
    "LatencyTable",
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

_MODULE_OF = {
    "Arch": "spaces.space",
    "KernelTable": "tables.kernel_table",
    "LatlabError": "errors",
    "LatencyTable": "tables.interface",
    "Prediction": "tables.interface",
    "Space": "spaces.space",
    "Table": "tables.block_table",
    "cost_matrix": "exchange.cost_matrix",
    "get_space": "spaces.loading",
    "load_table": "tables.file",
    "read_model": "models.loading",
    "save_table": "tables.file",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `latlab --help` does not wait for NumPy."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
