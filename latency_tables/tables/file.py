"""The table file: plain JSON that holds all it takes to price an arch or a model."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from latency_tables.base.disk import read_bytes
from latency_tables.base.outputs import FileKind, write_file
from latency_tables.base.table_format import FORMAT, VERSION
from latency_tables.base.table_format import MAX_TABLE_BYTES as MAX_TABLE_BYTES
from latency_tables.base.typed_json import from_json, to_json
from latency_tables.errors import InputError, excerpt
from latency_tables.kernels.pricing import KernelRows
from latency_tables.tables.block_rows import BlockRows
from latency_tables.tables.block_table import Table
from latency_tables.tables.heading import Heading
from latency_tables.tables.interface import LatencyTable
from latency_tables.tables.kernel_table import KernelTable
from latency_tables.tables.released import upgrade_version_1

_SOURCE_ADJECTIVES = {"build": "a measured", "fit": "a fitted", "import": "an imported"}


def load_table(path: str | PathLike[str]) -> Table | KernelTable:
    """Reads a table from a file that this or any earlier version of latlab wrote."""
    return parse_table(read_bytes(Path(path), MAX_TABLE_BYTES), str(path))


def save_table(table: LatencyTable, path: str | PathLike[str], force: bool = False) -> None:
    """Writes a table. Without `force`, it replaces only an earlier table of the same kind."""
    kind = table_file_kind(type(table), table.source.kind)
    write_file(Path(path), table_bytes(table), kind, force=force)


def table_file_kind(table_type: type[LatencyTable], source_kind: str) -> FileKind:
    """Returns the kind of file that holds a table of this type, made in this way.

    These are different kinds, so that a quick fit never replaces minutes of measuring.
    """

    def recognises(path: Path) -> bool:
        try:
            existing = load_table(path)
        except InputError:
            return False
        return isinstance(existing, table_type) and existing.source.kind == source_kind

    adjective = _SOURCE_ADJECTIVES.get(source_kind, "a derived")
    noun = "kernel table" if table_type is KernelTable else "block table"
    return FileKind(f"{adjective} {noun}", recognises)


def table_bytes(table: LatencyTable) -> bytes:
    """Returns the file, with a line for each row, slot and net so that it can be compared."""
    heading = to_json(table.heading)
    source = heading["source"]
    heading["source"] = {name: value for name, value in source.items() if value is not None}
    long_lists = {name: heading.pop(name) for name in ("references", "test")}
    signature = {"format": FORMAT, "version": VERSION, "model": table.model_name}
    document = signature | heading | to_json(table.body) | long_lists
    entries = (f" {json.dumps(name)}: {_one_per_line(value)}" for name, value in document.items())
    return ("{\n" + ",\n".join(entries) + "\n}\n").encode()


def parse_table(content: bytes | str, name: str = "the table") -> Table | KernelTable:
    """Reads a table from the content of its file. Messages refer to the file as `name`."""
    document = _parse_document(content, name)
    try:
        if document["version"] == 1:
            document = upgrade_version_1(document)
        missing = [key for key in ("id", "created") if key not in document]
        if missing:
            raise KeyError(missing[0])
        heading = from_json(Heading, document)
        if document["model"] == Table.model_name:
            return Table(heading, from_json(BlockRows, document))
        return KernelTable(heading, from_json(KernelRows, document))
    except KeyError as error:
        raise InputError(f"{name} is damaged: it lacks {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{name} is damaged, or of a later latlab: {error}") from None


def _parse_document(content: bytes | str, name: str) -> dict[str, Any]:
    """Parses the JSON, and checks that it is a table of a version and a kind that we know."""
    try:
        document = json.loads(content, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is not JSON ({error}); `latlab import` reads other tools' tables"
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f'{name} is not a latlab table: it lacks "format": "{FORMAT}"')
    version, model = document.get("version"), document.get("model")
    if version not in range(1, VERSION + 1) or model not in ("sum", "kernels"):
        raise InputError(
            f"{name} is {FORMAT} version {excerpt(version)} with a {excerpt(model)} model; this "
            f"latlab reads up to version {VERSION}, with a 'sum' or 'kernels' model. Upgrade latlab"
        )
    return document


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


def _one_per_line(value: Any) -> str:
    """Returns a value as JSON. A list of objects gets a line for each."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return json.dumps(value, allow_nan=False)
    lines = ",\n".join(f"  {json.dumps(entry, allow_nan=False)}" for entry in value)
    return f"[\n{lines}\n ]"
