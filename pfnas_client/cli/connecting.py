"""From a command's options to a server, a device or a table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latency_tables.errors import InputError

if TYPE_CHECKING:
    from latency_tables import Space, Table
    from latency_tables.tables.interface import LatencyTable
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


def open_space(name: str, server: str | None = None) -> "Space":
    """A server may know a name that this machine does not."""
    from latency_tables.spaces.builtin_spaces import is_space
    from latency_tables.spaces.loading import get_space, is_space_file

    if not (is_space(name) or is_space_file(name)):
        if Path(name).is_file():
            raise InputError(f"{name} is neither a space (.yaml, .py) nor a model (.onnx, .tflite)")
        if server:
            with open_server(server) as client:
                return client.space(name)
    return get_space(name)


def for_archs(table: "LatencyTable", space: "Space | None") -> "Table":
    from latency_tables import Table

    if space:
        return table.on(space)
    if not isinstance(table, Table):
        raise InputError("this is a kernel table: name the archs' space with --space")
    return table


def open_table(name: str, server: str | None) -> "LatencyTable":
    from latency_tables.models.loading import is_model_path
    from latency_tables.tables.file import load_table

    if re.fullmatch("[0-9a-f]{16}", name) and not Path(name).exists():
        with open_server(server) as client:
            return client.table(name)
    if is_model_path(name):
        raise InputError(f"{name} is a model, and the table comes first")
    if not (Path(name).exists() or Path(name).suffix):
        raise InputError(f"{name} is neither a table's file nor a whole id from `latlab tables`")
    return load_table(name)


def device_table(
    server: str | None, device: str, space: "Space | str", target: dict[str, Any] | None = None
) -> "LatencyTable":
    """The one that the server answers from."""
    if not server:
        raise InputError(f"--device {device} needs --server")
    with open_server(server) as client:
        return client.cost(device, space, target)


def settings_for(
    models: list[Path], given: dict[str, Any], remote: bool, timing_them: bool = True
) -> dict[str, Any]:
    """The runtime follows from the files, which are checked before anything starts."""
    from latency_tables.base.disk import read_start
    from latency_tables.models.loading import format_of

    formats = {format_of(read_start(model, 8)) for model in models}
    if len(formats) > 1:
        raise InputError("give either ONNX or TFLite models: each needs its own runtime")
    if remote:
        return given
    if timing_them and given.get("precision", "fp32") != "fp32" and "delegate" not in given:
        raise InputError("--precision is for archs: a model file has its own")
    return ({"runtime": "tflite"} if formats == {"tflite"} else {}) | given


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
