"""Answering from tables, and moving them in and out."""

import io
import json
import time
import zipfile
from typing import Annotated, Any

from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from latency_tables.digest import NAME
from latency_tables.errors import InputError, NotFoundError, excerpt, listing
from latency_tables.formats import FORMATS, export_files, peers
from latency_tables.spaces.catalog import get_space
from latency_tables.table import Table
from latency_tables.table_file import parse_table
from profiler_server import catalogue
from profiler_server.lab import Lab
from profiler_server.routes.plumbing import Id, lab_of, make_router, reply
from profiler_server.routes.shapes import (
    ImportRequest,
    Latencies,
    Latency,
    LatencyRequest,
    TableView,
)

router = make_router("tables")

Device = Annotated[str | None, Query(pattern=NAME, description="Files it under this name")]

_SELECTORS = {
    "device": "May be left out when only one fits",
    "space": "May be left out when only one fits",
    "target": 'An id, or settings such as {"threads": 4}',
    "table": "Pins one table by id",
}
_MEDIA = {
    "json": "application/json",
    "csv": "text/csv",
    "yaml": "application/yaml",
    "zip": "application/zip",
}


def _parameters(described: dict[str, str]) -> dict[str, Any]:
    """Declared by hand: FastAPI's own reading of them would take longer than the lookup."""
    return {
        "parameters": [
            {"name": name, "in": "query", "required": name == "arch", "description": text,
             "schema": {"type": "string"}}
            for name, text in described.items()
        ]
    }  # fmt: skip


def _chosen(request: Request) -> catalogue.Summary:
    return lab_of(request).catalogue.choose(*map(request.query_params.get, _SELECTORS))


@router.get(
    "/latency",
    response_model=Latency,
    openapi_extra=_parameters({"arch": "Text, or an OFA dict as JSON"} | _SELECTORS),
)
async def latency(request: Request) -> Response:
    """Prices one arch from the newest validated table. It never starts a measurement."""
    shelf, table_id = lab_of(request).shelf, _chosen(request)["id"]
    table = shelf.parsed.get(table_id) or await run_in_threadpool(shelf.load, table_id)
    archs = request.query_params.getlist("arch")
    if len(archs) != 1:
        raise InputError("give one arch; POST /latency takes many")
    return reply(table.predict(archs[0]).result())


@router.post("/latency", response_model=Latencies)
def latencies(request: Request, body: LatencyRequest) -> Response:
    """Prices many archs, in the order given."""
    lab = lab_of(request)
    target = json.dumps(body.target) if isinstance(body.target, dict) else body.target
    table = lab.shelf.load(lab.catalogue.choose(body.device, body.space, target, body.table)["id"])
    return reply({"results": table.results(body.listed())})


@router.get("/tables", response_model=list[TableView])
def stored(request: Request) -> Response:
    """Every table, newest first."""
    return reply(lab_of(request).catalogue.summaries)


@router.get("/tables/current", response_model=TableView, openapi_extra=_parameters(_SELECTORS))
def current(request: Request) -> Response:
    """The table that `/latency` would answer from."""
    return reply(_chosen(request))


def _store(lab: Lab, table: Table, device: str | None) -> Response:
    with lab.database.write() as db:
        summary = catalogue.store(db, table, device, time.time())
    lab.refresh()
    return reply(summary, 201)


@router.put(
    "/tables",
    status_code=201,
    response_model=TableView,
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": {"type": "object"}}},
        }
    },
)
async def upload(request: Request, device: Device = None) -> Response:
    """Stores a table file."""
    table = await run_in_threadpool(parse_table, await request.body(), "the body")
    return await run_in_threadpool(_store, lab_of(request), table, device)


@router.post("/tables/import", status_code=201, response_model=TableView)
def import_(request: Request, body: ImportRequest, device: Device = None) -> Response:
    """Stores a table in the ofa, proxyless or nsganetv2 format. It has no measured error."""
    table = peers.import_texts(get_space(body.space), body.files, body.resolutions)
    return _store(lab_of(request), table, device)


def _table(request: Request, table_id: str) -> Table:
    lab = lab_of(request)
    if all(summary["id"] != table_id for summary in lab.catalogue.summaries):
        lab.refresh()  # another server may have stored it a moment ago
    return lab.shelf.load(lab.catalogue.find(table_id)["id"])


def _file(name: str, content: bytes) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, media_type=_MEDIA[name.rpartition(".")[2]])


@router.get("/tables/{id}", responses={200: {"content": {media: {} for media in _MEDIA.values()}}})
def export(
    request: Request, id: Id, format: Annotated[str, Query(description=listing(FORMATS))] = "json"
) -> Response:
    """A table as a file. The ofa format is a zip archive with one file for each resolution."""
    files = export_files(_table(request, id), format)
    if format.lower() != "ofa":
        return _file(*files.popitem())
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return _file("ofa.zip", archive.getvalue())


@router.get("/tables/{id}/slots", response_model=list[tuple[str, float, float, float]])
def slots(request: Request, id: Id) -> Response:
    """Each slot's cheapest, mean and dearest block in ms, at the highest resolution."""
    return reply(_table(request, id).slot_costs())


@router.get(
    "/tables/{id}/{file}",
    responses={200: {"content": {_MEDIA["yaml"]: {}}}},
    response_class=Response,
)
def ofa_file(request: Request, id: Id, file: str) -> Response:
    """`<resolution>_lookup_table.yaml`, where Once-for-All's reader looks for it."""
    files = export_files(_table(request, id), "ofa")
    if file not in files:
        raise NotFoundError(f"unknown file {excerpt(file)}; there are {listing(files)}")
    return _file(file, files[file])
