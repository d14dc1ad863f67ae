"""Opens the server, device, space or table that a command's options name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from device_agents.options import flag
from latency_tables.errors import InputError
from pfnas_client.cli.options import looks_like_file
from pfnas_client.cli.target_options import SELECTING, GivenOptions

if TYPE_CHECKING:
    from latency_tables import LatencyTable, Space
    from pfnas_client.client import Client

LOCAL_DEVICE = "local"
"""The name under which commands without a server store what they measure."""

_TABLE_ID = re.compile("[0-9a-f]{16}")


class Where(TypedDict, total=False):
    """The keyword arguments that tell a client's `benchmark` and `build` where to measure."""

    device: str | None
    target: GivenOptions | None


class OpenDevice(NamedTuple):
    """A client, and the arguments with which it measures on the device that was asked for."""

    client: "Client"
    where: Where


@contextmanager
def open_server(server: str | None) -> Iterator["Client"]:
    """Yields a client of the server or, if there is none, of this user's own database."""
    from pfnas_client.client import Client

    if server:
        with Client(server) as client:
            yield client
    else:
        from pfnas_client.embedded import private_server

        with private_server() as (url, token), Client(url, token) as client:
            yield client


@contextmanager
def open_device(
    server: str | None, device: str | None, settings: GivenOptions
) -> Iterator[OpenDevice]:
    """Yields the means to measure on a server's device or, with no server, on this machine."""
    if server:
        agents_own = sorted(settings.keys() - SELECTING)
        if agents_own:
            raise InputError(f"{flag(agents_own[0])} is set on the agent, not with --server")
        with open_server(server) as client:
            yield OpenDevice(client, Where(device=device, target=settings or None))
    else:
        _require_local(device)
        from pfnas_client.embedded import local_device

        with local_device(**settings) as client:
            yield OpenDevice(client, Where())


def open_space(name: str, server: str | None = None, device: str | None = None) -> "Space":
    """Returns a built-in space, one from a file, or else one that the server knows by name.

    For the device `local`, the user's own database stands in for a server.
    """
    from latency_tables.spaces.builtin_spaces import is_space
    from latency_tables.spaces.loading import get_space, is_space_file

    if is_space(name) or is_space_file(name):
        return get_space(name)
    if Path(name).is_file():
        raise InputError(f"{name} is neither a space (.yaml, .py) nor a model (.onnx, .tflite)")
    if server or device == LOCAL_DEVICE:
        with open_server(server) as client:
            return client.space(name)
    if looks_like_file(name):
        raise InputError(f"there is no file {name}")
    return get_space(name)  # This raises, with a list of the built-in spaces.


def open_table(name: str, server: str | None) -> "LatencyTable":
    """Returns the table in a file, or the one with that id in a server's or the user's database."""
    from latency_tables.models.loading import is_model_path
    from latency_tables.tables.file import load_table

    path = Path(name)
    if _TABLE_ID.fullmatch(name) and not path.exists():
        with open_server(server) as client:
            return client.table(name)
    if is_model_path(name):
        raise InputError(f"{name} is a model, and the table comes first")
    if not (path.exists() or path.suffix):
        raise InputError(f"{name} is neither a table's file nor a whole id from `latlab tables`")
    return load_table(path)


def device_table(
    server: str | None, device: str, space: "Space | str", target: GivenOptions | None = None
) -> "LatencyTable":
    """Returns the table that the server, or the user's own database, has for a device."""
    if not server:
        _require_local(device)
    with open_server(server) as client:
        return client.cost(device, space, target)


def _require_local(device: str | None) -> None:
    if device not in (None, LOCAL_DEVICE):
        raise InputError(
            f"--device {device} needs --server; without one, "
            f"the only device is this machine, which is called {LOCAL_DEVICE}"
        )
