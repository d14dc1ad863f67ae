"""From a command's options to a server, a device or a table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latency_tables.errors import InputError

if TYPE_CHECKING:
    from latency_tables.table import Table
    from pfnas_client.client import Client

# With a server these choose among the targets its agents have offered.
SELECTING = ("runtime", "threads", "batch", "precision", "cores")


@contextmanager
def open_server(server: str | None) -> Iterator["Client"]:
    """The server given, or else this user's own database."""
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
    server: str | None, device: str | None, settings: dict[str, Any]
) -> Iterator[tuple["Client", dict[str, Any]]]:
    """A client, and the arguments that aim its `benchmark` and `build` at the target."""
    if server:
        for name in sorted(settings.keys() - SELECTING):
            raise InputError(f"--{name.replace('_', '-')} is set on the agent, not with --server")
        with open_server(server) as client:
            yield client, {"device": device, "target": settings or None}
    elif device:
        raise InputError(
            f"--device {device} needs --server; without both, this machine is measured"
        )
    else:
        from pfnas_client.embedded import local_device

        with local_device(**settings) as client:
            yield client, {}


def open_table(name: str, server: str | None) -> "Table":
    from latency_tables.table_file import load_table

    if Path(name).exists() or not re.fullmatch("[0-9a-f]{16}", name):
        return load_table(name)
    with open_server(server) as client:
        return client.table(name)


def settings_like(
    target: dict[str, Any] | None, given: dict[str, Any], remote: bool
) -> dict[str, Any]:
    """The settings that measure as a table's target did, but for those the user gave."""
    if target is None:
        return given
    settings = {name: target[name] for name in SELECTING if target[name] is not None}
    runtime, backend = target["runtime"], target["backend"]
    if remote or given.get("runtime", runtime) != runtime:
        return settings | given
    if "android" in target["details"] and "adb" not in given:
        raise InputError(f"this table is of a {target['hardware']}: add --adb, or --server")
    if runtime == "torch" and backend != "cpu":
        graph, tf32 = backend == "cuda-graph", target["details"]["tf32"]
        settings |= {"provider": "cuda", "cuda_graph": graph, "tf32": tf32}
    elif option := {"onnxruntime": "provider", "tflite": "delegate", "command": "model_format"}.get(
        runtime
    ):
        settings[option] = backend
    return settings | given
