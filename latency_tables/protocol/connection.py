"""What agents and clients both need in order to reach a server and to read its errors."""

import ipaddress
import json
import re
from typing import TypedDict
from urllib.parse import SplitResult, unquote, urlsplit

from latency_tables.errors import InputError, excerpt

_MAX_DETAIL_CHARS = 300
_PRINTABLE_ASCII = re.compile(r"[!-~]*")
# A password runs from the user's name to the last @. It is also found in a mistyped URL, which
# is the very one that a message will quote.
_USER_AND_PASSWORD = re.compile(r"(?:[\w+.-]*:/+)?[^:]*:(?P<password>.+)@", re.DOTALL)


class HttpArguments(TypedDict):
    """The keyword arguments with which `httpx.Client` reaches one server."""

    base_url: str
    auth: tuple[str, str] | None
    headers: dict[str, str]
    trust_env: bool


def connection(url: str | None, token: str | None) -> HttpArguments:
    """Returns the arguments of an HTTP client for a server.

    A user and a password in the URL, as a proxy may ask for, are moved out of `base_url`. That
    address is therefore safe to show in any message.
    """
    parts = _split_server_url(url or "")
    token = (token or "").strip()
    if not _PRINTABLE_ASCII.fullmatch(token):
        raise InputError("the token has characters that no token has")
    login = unquote(parts.username or ""), unquote(parts.password or "")
    return HttpArguments(
        base_url=parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
        auth=login if any(login) else None,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        # Only a remote server may be reached through the environment's proxy.
        trust_env=not is_loopback(parts.hostname),
    )


def password_in(url: str) -> str | None:
    """Returns the password in a server's or a database's URL, even if the URL is malformed."""
    found = _USER_AND_PASSWORD.match(url)
    return found["password"] if found else None


def is_loopback(host: str | None) -> bool:
    """Says whether a host's name or address is one that only this machine can reach."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def detail(body: str) -> str:
    """Returns the message in the body of an error. A body that is not latlab's is cut short."""
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, KeyError, TypeError):
        return body[:_MAX_DETAIL_CHARS]


def _split_server_url(url: str) -> SplitResult:
    """Returns the parts of a URL, or raises an InputError if no server can have it."""
    try:
        parts = urlsplit(url)
        has_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        # An @ after the host means that a /, ? or # in the password was taken to end the host.
        if has_address and url.isprintable() and url.count("@") == parts.netloc.count("@"):
            return parts
    except ValueError:
        pass
    password = password_in(url)
    shown = url.replace(f":{password}@", ":***@") if password else url
    raise InputError(f"a server's URL looks like http://host:8000, not {excerpt(shown)}")
