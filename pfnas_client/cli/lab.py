"""Commands that run a shared lab, or ask one what it has."""

import os
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_server, open_table
from pfnas_client.home import default_database

if TYPE_CHECKING:
    from profiler_server.storage.database import Database

token = typer.Typer(help="Make, list and revoke a server's tokens.", no_args_is_help=True)

TokenName = Annotated[str, typer.Argument(help="Whose it is.")]


def _log_to_stderr() -> None:
    import logging

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("latlab").setLevel(logging.INFO)


def serve(
    host: Annotated[str, typer.Option(help="Any other than loopback needs tokens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8000,
    db: o.Database = None,
    lease: Annotated[
        float, typer.Option(min=1, max=3600, help="Seconds before a silent agent loses its work.")
    ] = 30,
    as_json: o.AsJson = False,
) -> None:
    """Run the server that agents and searches talk to."""
    from profiler_server import serving

    _log_to_stderr()
    with suppress(KeyboardInterrupt):
        serving.serve(
            db or default_database(),
            host,
            port,
            lease,
            lambda url: out.emit({"url": url}, as_json, url),
        )


@o.with_settings
def agent(
    server: Annotated[str, typer.Option(metavar="URL", envvar="LATLAB_SERVER", help="The server.")],
    name: Annotated[str, typer.Option(help="This device's name in the lab.")],
    settings: dict[str, Any],
    as_json: o.AsJson = False,
) -> None:
    """Measure for a server, until stopped."""
    from device_agents.agent import Agent
    from device_agents.measurer import Measurer
    from device_agents.settings import Settings

    _log_to_stderr()
    with (
        closing(Measurer(Settings.of(name=name, **settings))) as measurer,
        suppress(KeyboardInterrupt),
    ):
        worker = Agent(server, measurer, os.environ.get("LATLAB_TOKEN"))
        target = worker.register()
        out.emit(
            {"id": target.id} | target.settings(),
            as_json,
            out.describe_target(target.settings()),
        )
        try:
            worker.run()
        finally:
            worker.leave()


def upload(
    table: o.TableName, server: o.Server = None, device: o.Device = None, as_json: o.AsJson = False
) -> None:
    """Store a table on a server, under its own device's name or --device."""
    loaded = open_table(table, server)
    with open_server(server) as client:
        stored = client.upload(loaded, device)
        runs = {each["name"]: each["target_id"] for each in client.devices()}.get(stored["device"])
    if runs and stored["target_id"] not in (None, runs):
        out.say(
            f"{stored['device']} now runs another target, so this table answers only by its id."
        )
    out.emit(stored, as_json, f"Stored as {stored['id']}")


def devices(server: o.Server = None, as_json: o.AsJson = False) -> None:
    """List a server's devices, or those measured from this machine."""
    with open_server(server) as client:
        found = client.devices()
    rows = [device | {"target": out.describe_target(device["target"])} for device in found]
    out.emit(
        found, as_json, out.aligned(rows, ["name", "state", "open_jobs", "target_id", "target"])
    )


def tables(server: o.Server = None, as_json: o.AsJson = False) -> None:
    """List a server's tables, or those built from this machine."""
    with open_server(server) as client:
        found = client.tables()
    rows = [
        (table["target"] or {})
        | table
        | {"error": table["error"] and "{mean_percent:.1f}% {verdict}".format(**table["error"])}
        for table in found
    ]
    columns = [
        "id",
        "space",
        "device",
        "runtime",
        "threads",
        "batch",
        "precision",
        "error",
        "created",
    ]
    out.emit(found, as_json, out.aligned(rows, columns))


def _database(location: str | None) -> "Database":
    from profiler_server.storage.database import Database

    return Database(location or default_database())


@token.command("create")
def create_token(
    name: TokenName,
    device: Annotated[
        str | None, typer.Option(help="Make it the token of this device's agent.")
    ] = None,
    db: o.Database = None,
    as_json: o.AsJson = False,
) -> None:
    """Print a new token, once. From then on the server needs one from every caller."""
    from profiler_server import tokens

    with _database(db).write() as connection:
        made = tokens.create(connection, name, device, time.time())
    out.emit({"name": name, "device": device, "token": made}, as_json, made)


@token.command("list")
def list_tokens(db: o.Database = None, as_json: o.AsJson = False) -> None:
    """List tokens by name."""
    from profiler_server import tokens

    with _database(db).read() as connection:
        out.emit_rows(tokens.describe(connection), ["name", "role", "device", "revoked"], as_json)


@token.command("revoke")
def revoke_token(name: TokenName, db: o.Database = None, as_json: o.AsJson = False) -> None:
    """Running servers stop accepting it within a second or two."""
    from profiler_server import tokens

    with _database(db).write() as connection:
        tokens.revoke(connection, name, time.time())
    out.emit({"name": name, "revoked": True}, as_json, f"Revoked {name}")
