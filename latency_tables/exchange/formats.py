"""The formats that a table can be exported in."""

from latency_tables.base.outputs import FileKind
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.exchange import peers
from latency_tables.exchange.spreadsheet import EXPORTED_CSV, csv_bytes
from latency_tables.tables.file import table_bytes, table_file_kind
from latency_tables.tables.interface import LatencyTable

FORMATS = ("json", "csv", *peers.DIALECTS)


def formats_of(table: LatencyTable) -> list[str]:
    """Returns the formats that can hold the table. All but JSON list the blocks of one space."""
    if table.own_space is None:
        return ["json"]
    layout = table.on().layout
    return ["json", "csv", *(name for name in peers.DIALECTS if peers.fits(layout, name))]


def export_files(table: LatencyTable, format_name: str) -> dict[str, bytes]:
    """Returns the files of an export by their usual names. Only `ofa` has more than one."""
    format_name = format_name.lower()
    if format_name not in FORMATS:
        raise InputError(f"unknown format {excerpt(format_name)}; there are {listing(FORMATS)}")
    if format_name not in formats_of(table):
        raise InputError(
            f"the {format_name} format cannot hold {table.summary().space}; "
            f"use {listing(formats_of(table))}"
        )
    if format_name == "json":
        return {"table.json": table_bytes(table)}
    if format_name == "csv":
        return {"table.csv": csv_bytes(table.on())}
    return peers.export(table.on(), format_name)


def export_file_kind(table: LatencyTable, format_name: str) -> FileKind:
    """Returns the kind of the files that `export_files` gives."""
    kinds = {"json": table_file_kind(type(table), table.source.kind), "csv": EXPORTED_CSV}
    return kinds.get(format_name.lower(), peers.EXPORTED_YAML)
