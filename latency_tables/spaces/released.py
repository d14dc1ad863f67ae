"""Reads the descriptions of spaces that the first release stored."""

from typing import Any


def upgrade_spec(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a description that makes today the networks that `stored` made in that release."""
    return stored
