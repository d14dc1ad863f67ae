"""Content hashes: the ids of blocks, networks, targets and tables."""

import hashlib
import json


def digest(content: object) -> str:
    """Sixteen hex digits that depend only on the JSON value of `content`."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
