"""Moves tables in and out of the server as files."""

import io
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from latency_tables.errors import NotFoundError, excerpt, listing
from latency_tables.exchange import peers
from latency_tables.exchange.formats import export_files
from latency_tables.tables.file import parse_table
from latency_tables.tables.interface import Bar
from profiler_server.requests import ImportRequest
from profiler_server.stored_tables import TableView, made_at, store_table
from profiler_server.stores import Stores


class ExportedFile(NamedTuple):
    """A file to send, with the name that it is usually saved under."""

    name: str
    content: bytes


def store_upload(stores: Stores, file: Path, device: str | None) -> TableView:
    """Stores the table in a file, and makes its space known by name."""
    table = parse_table(file.read_bytes(), "the body")
    if table.own_space:
        stores.spaces.introduce(table.own_space, made_at(table.heading.created, time.time()))
    with stores.database.write() as db:
        return store_table(db, table, device, time.time())


def store_import(stores: Stores, request: ImportRequest, device: str | None) -> TableView:
    """Stores a table that another tool wrote."""
    space = stores.spaces.load(stores.spaces.resolve(request.space))
    table = peers.import_texts(space, request.files, request.resolutions)
    with stores.database.write() as db:
        return store_table(db, table, device, time.time())


def export(stores: Stores, table_id: str, format_name: str) -> ExportedFile:
    """Returns a table as one file. The files of the ofa format are put in a zip archive."""
    files = export_files(stores.tables.load(table_id), format_name)
    if format_name.lower() != "ofa":
        return ExportedFile(*files.popitem())
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return ExportedFile("ofa.zip", archive.getvalue())


def export_ofa_file(stores: Stores, table_id: str, name: str) -> ExportedFile:
    """Returns one of the files of a table in the ofa format."""
    files = export_files(stores.tables.load(table_id), "ofa")
    if name not in files:
        raise NotFoundError(f"unknown file {excerpt(name)}; there are {listing(files)}")
    return ExportedFile(name, files[name])


def slot_bars(stores: Stores, table_id: str) -> list[Bar]:
    """Returns the cheapest, mean and dearest block of each slot. A kernel table has no slots."""
    table = stores.tables.load(table_id)
    return table.chart().bars if table.own_space else []
