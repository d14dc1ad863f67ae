"""What a search uses: the client of a latlab server, the searches, and the `latlab` command."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pfnas_client.client import Client

__all__ = ["Client"]


def __getattr__(name: str) -> Any:
    """Imports `Client` on first use, so that `latlab --help` does not wait for httpx and NumPy."""
    if name != "Client":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pfnas_client.client import Client

    return Client
