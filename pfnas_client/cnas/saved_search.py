"""The file `evaluations.json`, from which a search resumes."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latency_tables.base.disk import read_bytes
from latency_tables.base.outputs import FileKind, write_file
from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import InputError
from pfnas_client.cnas.history import Evaluation, Round
from pfnas_client.results_folder import Receipt
from pfnas_client.search.accuracy import Fingerprint

FILE_NAME, FORMAT, VERSION = "evaluations.json", "latlab-evaluations", 2

_MAX_BYTES = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class SavedSearch:
    """The content of the file. Version 1 has a `key`, and no settings, fingerprint or receipts."""

    version: int = 1
    key: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """The settings that a resumed search must share, by the words that a message uses for each."""
    fingerprint: Fingerprint | None = None
    receipts: list[Receipt] = field(default_factory=list)
    pending: list[str]
    rounds: list[Round]
    evaluations: list[Evaluation]


def read_saved_search(path: Path) -> SavedSearch | None:
    """Returns the search that a file holds, or None if there is no such file of latlab's."""
    if not path.is_file():
        return None
    try:
        document = json.loads(read_bytes(path, _MAX_BYTES))
        saved = from_json(SavedSearch, document)
    except (ValueError, RecursionError):
        return None
    if saved.version > VERSION:
        raise InputError(f"{path} is {FORMAT} version {saved.version}; upgrade latlab")
    return saved if saved.key or document.get("format") == FORMAT else None


def write_saved_search(path: Path, saved: SavedSearch, *, force: bool = False) -> None:
    """Writes the file. Without `force`, it replaces only a file of the same kind."""
    document: dict[str, Any] = {"format": FORMAT, **_without_nulls(to_json(saved))}
    document["evaluations"] = list(map(_without_nulls, document["evaluations"]))
    write_file(path, json.dumps(document).encode(), SAVED_SEARCH, force=force)


def _without_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if value is not None}


def _is_saved_search(path: Path) -> bool:
    try:
        return read_saved_search(path) is not None
    except InputError:
        return False


SAVED_SEARCH = FileKind("a search's list of evaluations", _is_saved_search)
