"""Identifiers: content hashes for blocks, networks, targets and tables, and names for the rest."""

import hashlib
import json

# Safe in a URL, a page, a shell and a spreadsheet.
NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
SPACE_NAME = r"^[a-z0-9][a-z0-9._+=(),-]{0,255}$"  # with the rules that change it


def digest(content: object) -> str:
    """Sixteen hex digits that depend only on the JSON value of `content`."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
