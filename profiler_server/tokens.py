"""Access tokens. Only their hashes are stored; being random, they need no salt."""

import hashlib
import re
import secrets
from typing import Any, NamedTuple

import sqlalchemy as sa

from latency_tables.base.identifiers import NAME
from latency_tables.errors import ConflictError, InputError, NotFoundError, excerpt, listing
from profiler_server.storage.schema import tokens


class Caller(NamedTuple):
    is_client: bool
    is_agent: bool
    device: str | None = None  # the only device it may speak for


ANYONE = Caller(is_client=True, is_agent=True)


def hashed(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def create(db: sa.Connection, name: str, device: str | None, now: float) -> str:
    """A token for the agent of `device` or, without one, for a client."""
    for given in (name, device or name):
        if not re.fullmatch(NAME, given):
            raise InputError(f"{excerpt(given)}: a name is up to 64 letters, digits, '.', '_', '-'")
    if any(row["name"] == name for row in describe(db)):
        raise ConflictError(f"there has already been a token named {name}; choose another name")
    token = f"latlab_{secrets.token_urlsafe(32)}"
    db.execute(
        sa.insert(tokens).values(name=name, sha256=hashed(token), device=device, created_at=now)
    )
    return token


def revoke(db: sa.Connection, name: str, now: float) -> None:
    """The row stays, so that revoking the last token does not open the server to all."""
    if not db.execute(
        sa.update(tokens).where(tokens.c.name == name).values(revoked_at=now)
    ).rowcount:
        names = listing(row["name"] for row in describe(db))
        raise NotFoundError(f"unknown token {excerpt(name)}; there are {names}")


def describe(db: sa.Connection) -> list[dict[str, Any]]:
    return [
        {"name": row.name, "role": "agent" if row.device else "client", "device": row.device,
         "revoked": row.revoked_at is not None}
        for row in db.execute(sa.select(tokens).order_by(tokens.c.created_at))
    ]  # fmt: skip


def callers(db: sa.Connection) -> dict[str, Caller] | None:
    """By hash. None if no token was ever made."""
    rows = db.execute(sa.select(tokens)).all()
    valid = (row for row in rows if row.revoked_at is None)
    found = {row.sha256: Caller(not row.device, bool(row.device), row.device) for row in valid}
    return found if rows else None
