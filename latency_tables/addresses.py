"""Small facts about a server's address and answers that agents and clients both need."""

import ipaddress
import json
from urllib.parse import urlsplit


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_remote(url: str) -> bool:
    """Only a remote server may be reached through the environment's proxy."""
    return not is_loopback(urlsplit(url).hostname)


def detail(body: str) -> str:
    """The message in an error's body."""
    try:
        return str(json.loads(body)["detail"])
    except (ValueError, KeyError, TypeError):
        return body[:300]
