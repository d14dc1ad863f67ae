"""Identifiers: content hashes for blocks, networks, targets and tables, and names for the rest."""

import hashlib
import json

# Names that match these patterns are safe in a URL, a page, a shell and a spreadsheet.
NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
SPACE_NAME = r"^[a-z0-9][a-z0-9._+=(),-]{0,255}$"  # It may include the rules that change a space.

# Commands, routes and listings call a kernel table this, so no space may have the name.
KERNEL_TABLE_NAME = "ops"


def digest(content: object) -> str:
    """Returns sixteen hex digits that depend only on the JSON value of `content`."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
