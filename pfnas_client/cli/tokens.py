"""The `token` commands, which work directly on a server's database."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from latency_tables.errors import InputError
from pfnas_client.cli import options
from pfnas_client.cli.output import emit, emit_rows

if TYPE_CHECKING:
    from profiler_server.storage.database import Database

token = typer.Typer(help="Make, list and revoke a server's tokens.", no_args_is_help=True)

TokenName = Annotated[str, typer.Argument(help="Whose it is.")]


@token.command("create")
def create_token(
    name: TokenName,
    device: Annotated[
        str | None, typer.Option(help="Make it the token of this device's agent.")
    ] = None,
    db: options.Database = None,
    new_db: Annotated[
        bool, typer.Option("--new-db", help="Set up --db, if no server has used it yet.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Print a new token, once. From then on the server needs one from every caller."""
    from profiler_server import tokens

    may_be_new = new_db or _is_servers_own_postgresql(db)
    with _open_database(db, may_be_new) as database, database.write() as connection:
        secret = tokens.create(connection, name, device, time.time())
        # A token that cannot be printed is rolled back, or it would use up its name.
        emit({"name": name, "device": device, "token": secret}, as_json, secret)


@token.command("list")
def list_tokens(db: options.Database = None, as_json: options.AsJson = False) -> None:
    """List tokens by name."""
    from profiler_server import tokens

    with _open_database(db) as database, database.read() as connection:
        emit_rows(tokens.describe(connection), ["name", "role", "device", "revoked"], as_json)


@token.command("revoke")
def revoke_token(
    name: TokenName, db: options.Database = None, as_json: options.AsJson = False
) -> None:
    """Revoke a token. Running servers stop accepting it within a second or two."""
    from profiler_server import tokens

    with _open_database(db) as database, database.write() as connection:
        tokens.revoke(connection, name, time.time())
    emit({"name": name, "revoked": True}, as_json, f"Revoked {name}")


@contextmanager
def _open_database(db: str | None, may_be_new: bool = False) -> Iterator["Database"]:
    """Opens --db, or the default database.

    A mistyped --db is refused. A token in a new database would leave the real server open.
    """
    from profiler_server.storage.database import Database

    location, must_exist = options.read_database(db), db is not None and not may_be_new
    try:
        database = Database(location, must_exist=must_exist)
    except InputError as error:
        if not must_exist:
            raise
        raise InputError(f"{error}. `latlab token create --new-db` sets up a new one") from None
    try:
        yield database
    finally:
        database.engine.dispose()


def _is_servers_own_postgresql(db: str | None) -> bool:
    """Says whether this is a PostgreSQL database that the environment names, as in docker-compose.

    Someone has created that database, and the server will read the same variable. So it is no
    typo even while it is empty.
    """
    return db is not None and db == os.environ.get("LATLAB_DB") and db.startswith("postgres")
