"""Tables in other shapes: for spreadsheets, and for other tools' readers."""

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.exchange import peers
from latency_tables.exchange.spreadsheet import csv_files
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import AnyTable, table_bytes

FORMATS = ("json", "csv", *peers.DIALECTS)


def formats_of(table: AnyTable) -> list[str]:
    """Those that can hold it."""
    if not isinstance(table, Table):
        return ["json"]
    return [
        name for name in FORMATS if name not in peers.DIALECTS or peers.fits(table.layout, name)
    ]


def export_files(table: AnyTable, name: str) -> dict[str, bytes]:
    """The files of an export, by their usual names. Only `ofa` has more than one."""
    name = name.lower()
    if name not in FORMATS:
        raise InputError(f"unknown format {excerpt(name)}; there are {listing(FORMATS)}")
    if name not in (fitting := formats_of(table)):
        raise InputError(
            f"the {name} format cannot hold {table.summary()['space']}; use {listing(fitting)}"
        )
    if name == "json" or not isinstance(table, Table):
        return {"table.json": table_bytes(table)}
    return csv_files(table) if name == "csv" else peers.export(table, name)
