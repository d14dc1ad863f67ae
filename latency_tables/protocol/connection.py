"""Small facts about a server's address and answers that agents and clients both need."""

import ipaddress
import json
import re
from typing import Any
from urllib.parse import urlsplit

from latency_tables.errors import InputError, excerpt


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def connection(url: str | None, token: str | None) -> dict[str, Any]:
    """The arguments of an HTTP client for this server."""
    try:
        parts = urlsplit(url or "")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise InputError(
            f"a server's URL looks like http://host:8000, not {excerpt(url)}"
        ) from None
    token = (token or "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError("the token has characters that no token has")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    # Only a remote server may be reached through the environment's proxy.
    return {"base_url": url, "headers": headers, "trust_env": not is_loopback(parts.hostname)}


def detail(body: str) -> str:
    """The message in an error's body."""
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, KeyError, TypeError):
        return body[:300]
