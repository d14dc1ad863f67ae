"""Access tokens. Only their hashes are stored, and since they are random they need no salt."""

import hashlib
import re
import secrets
from typing import Literal, NamedTuple, TypedDict

import sqlalchemy as sa

from latency_tables.base.identifiers import NAME
from latency_tables.errors import (
    ConflictError,
    ForbiddenError,
    InputError,
    NotFoundError,
    excerpt,
    listing,
)
from profiler_server.storage.schema import tokens


class Caller(NamedTuple):
    """What the sender of a request may do."""

    is_client: bool
    is_agent: bool
    device: str | None = None
    """The only device that it may speak for."""

    def require_device(self, device: str) -> None:
        """Raises a ForbiddenError unless the caller may speak for a device."""
        if self.device not in (None, device):
            raise ForbiddenError(f"this token is for the device {self.device}, not for {device}")


ANYONE = Caller(is_client=True, is_agent=True)


class TokenView(TypedDict):
    """What `latlab token list` shows of a token."""

    name: str
    role: Literal["agent", "client"]
    device: str | None
    revoked: bool


def hashed(token: str) -> str:
    """Returns the form in which a token is stored."""
    return hashlib.sha256(token.encode()).hexdigest()


def create(db: sa.Connection, name: str, device: str | None, now: float) -> str:
    """Returns a new token for the agent of `device` or, without one, for a client."""
    for given in (name, name if device is None else device):
        if not re.fullmatch(NAME, given):
            raise InputError(f"{excerpt(given)}: a name is up to 64 letters, digits, '.', '_', '-'")
    if any(each["name"] == name for each in describe(db)):
        raise ConflictError(f"there has already been a token named {name}; choose another name")
    token = f"latlab_{secrets.token_urlsafe(32)}"
    db.execute(
        sa.insert(tokens).values(name=name, sha256=hashed(token), device=device, created_at=now)
    )
    return token


def revoke(db: sa.Connection, name: str, now: float) -> None:
    """Revokes a token. Its row stays, so that revoking the last does not open the server to all."""
    revoked = db.execute(sa.update(tokens).where(tokens.c.name == name).values(revoked_at=now))
    if not revoked.rowcount:
        names = listing(each["name"] for each in describe(db))
        raise NotFoundError(f"unknown token {excerpt(name)}; there are {names}")


def describe(db: sa.Connection) -> list[TokenView]:
    """Lists every token that was ever made, oldest first."""
    return [
        TokenView(
            name=row.name,
            role="agent" if row.device else "client",
            device=row.device,
            revoked=row.revoked_at is not None,
        )
        for row in db.execute(sa.select(tokens).order_by(tokens.c.created_at))
    ]


def callers(db: sa.Connection) -> dict[str, Caller] | None:
    """Returns the caller of each valid token by its hash, or None if no token was ever made."""
    rows = db.execute(sa.select(tokens)).all()
    if not rows:
        return None
    return {
        row.sha256: Caller(is_client=not row.device, is_agent=bool(row.device), device=row.device)
        for row in rows
        if row.revoked_at is None
    }
