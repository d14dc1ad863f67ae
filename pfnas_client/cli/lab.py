"""The commands that run a shared lab, or ask one what it has."""

import logging
import os
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from pfnas_client.cli import options
from pfnas_client.cli.connecting import open_server, open_table
from pfnas_client.cli.output import Row, aligned, emit, say
from pfnas_client.cli.target_options import GivenOptions, with_settings

if TYPE_CHECKING:
    from pfnas_client.results import TableEntry

_DEVICE_COLUMNS = ("name", "state", "open_jobs", "target_id", "target")
_TARGET_COLUMNS = ("runtime", "threads", "batch", "precision")
_TABLE_COLUMNS = ("id", "space", "device", *_TARGET_COLUMNS, "error", "created")


def serve(
    host: Annotated[str, typer.Option(help="Any other than loopback needs tokens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
    db: options.Database = None,
    lease: Annotated[
        float, typer.Option(min=1, max=3600, help="Seconds before a silent agent loses its work.")
    ] = 30,
    as_json: options.AsJson = False,
) -> None:
    """Run the server that agents and searches talk to."""
    from profiler_server import serving

    def announce(url: str) -> None:
        emit({"url": url}, as_json, url)

    _keep_a_log()
    with suppress(KeyboardInterrupt):  # That is how a server is meant to end.
        serving.serve(options.read_database(db), host, port, lease, announce)


@with_settings  # This adds --runtime, --threads and the like, and passes them as `settings`.
def agent(
    server: Annotated[str, typer.Option(metavar="URL", envvar="LATLAB_SERVER", help="The server.")],
    name: Annotated[str, typer.Option(help="This device's name in the lab.")],
    settings: GivenOptions,
    as_json: options.AsJson = False,
) -> None:
    """Measure for a server, until stopped."""
    from device_agents.agent import Agent
    from device_agents.measurer import Measurer
    from device_agents.settings import Settings

    _keep_a_log()
    measurer = Measurer(Settings.of(name=name, **settings))
    with closing(measurer), suppress(KeyboardInterrupt):  # That is how an agent is meant to end.
        worker = Agent(server, measurer, os.environ.get("LATLAB_TOKEN"))
        target = worker.register()
        try:
            emit({"id": target.id} | target.settings(), as_json, target.describe())
            worker.run()
        finally:
            worker.leave()


def upload(
    table_name: options.TableName,
    server: options.Server = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Store a table on a server, under its own device's name or --device."""
    table = open_table(table_name, server)
    with open_server(server) as client:
        stored = client.upload(table, device)
        current_targets = {each["name"]: each["target_id"] for each in client.devices()}
    current_target = current_targets.get(stored["device"] or "")
    if current_target and stored["target_id"] not in (None, current_target):
        say(f"{stored['device']} now runs another target, so this table answers only by its id.")
    emit(stored, as_json, f"Stored as {stored['id']}")


def devices(server: options.Server = None, as_json: options.AsJson = False) -> None:
    """List a server's devices, or those measured from this machine."""
    with open_server(server) as client:
        entries = client.devices()
    from pfnas_client.results import targets_of

    rows = [{**entry, "target": targets_of(entry)[0].describe()} for entry in entries]
    emit(entries, as_json, aligned(rows, _DEVICE_COLUMNS))


def tables(server: options.Server = None, as_json: options.AsJson = False) -> None:
    """List a server's tables, or those built from this machine."""
    with open_server(server) as client:
        entries = client.tables()
    emit(entries, as_json, aligned(list(map(_table_row, entries)), _TABLE_COLUMNS))


def _table_row(entry: "TableEntry") -> Row:
    """Returns a table's line in the list, with its target's settings and its error in brief."""
    error, brief_error = entry["error"], None
    if error:
        brief_error = f"{error['mean_percent']:.1f}% {error['verdict']}"
        if error.get("failed_nets"):
            brief_error += f", {error['failed_nets']} nets failed"
    return {**(entry["target"] or {}), **entry, "error": brief_error}


def _keep_a_log() -> None:
    """Logs to stderr with times and tracebacks, as suits a command that runs for days."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("latlab").setLevel(logging.INFO)
