"""Answering from tables, and moving them in and out."""

import io
import json
import time
import zipfile
from typing import Annotated, Any

from fastapi import Query, Request, Response
from starlette.concurrency import run_in_threadpool

from latency_tables.base.identifiers import NAME
from latency_tables.errors import InputError, NotFoundError, excerpt, listing
from latency_tables.exchange import peers
from latency_tables.exchange.formats import FORMATS, export_files
from latency_tables.kernels import OPS
from latency_tables.spaces.builtin_spaces import is_space
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import parse_table
from latency_tables.tables.interface import LatencyTable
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
    if not isinstance(table, Table):
        space = request.query_params.get("space")
        table = await run_in_threadpool(_for_archs, lab_of(request), table_id, space, archs)
    return reply(table.predict(archs[0]).result())


def _for_archs(lab: Lab, table_id: str, space: Space | str | None, archs: list[Any]) -> Table:
    """From a kernel table, at the space's own resolutions and at those of the archs."""
    if space is None or space == OPS:
        raise InputError("name the arch's space: the only table that fits is a kernel table")
    space = lab.spaces.resolve(space) if isinstance(space, str) else space
    if other := set(space.encode(archs)[:, -1].tolist()) - set(space.resolutions):
        space = space.at({*other, *space.resolutions})
    return lab.shelf.on(table_id, space)


@router.post("/latency", response_model=Latencies)
def latencies(request: Request, body: LatencyRequest) -> Response:
    """Prices many archs, in the order given, or one model from a kernel table."""
    lab = lab_of(request)
    target = json.dumps(body.target) if isinstance(body.target, dict) else body.target
    described = lab.spaces.resolve(body.space) if isinstance(body.space, dict) else None
    name: Any = OPS if body.model else described.name if described else body.space
    if described:
        lab.refresh()
    table = lab.shelf.load(lab.catalogue.choose(body.device, name, target, body.table)["id"])
    if isinstance(table, Table):
        return reply(
            {"results": [p.result() for p in table.predict_archs(body.listed(), described)]}
        )
    if body.model:
        graph = lab.uploads.graph(
            body.model, body.shapes, table.target.batch if table.target else 1
        )
        return reply({"results": [{"model": body.model} | table.predict_model(graph).result()]})
    archs = body.listed()
    priced = _for_archs(lab, table.id, described or name, archs).predict_archs(archs)
    return reply({"results": [prediction.result() for prediction in priced]})


@router.get("/tables", response_model=list[TableView])
def stored(request: Request) -> Response:
    """Every table, newest first."""
    return reply(lab_of(request).catalogue.summaries)


@router.get("/tables/current", response_model=TableView, openapi_extra=_parameters(_SELECTORS))
def current(request: Request) -> Response:
    """The table that `/latency` would answer from."""
    return reply(_chosen(request))


def _store(lab: Lab, table: LatencyTable, device: str | None) -> Response:
    if isinstance(table, Table) and not is_space(table.space.name):
        lab.spaces.resolve(table.space.spec)  # so that its name can be used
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
    table = peers.import_texts(
        lab_of(request).spaces.resolve(body.space), body.files, body.resolutions
    )
    return _store(lab_of(request), table, device)


def _table(request: Request, table_id: str) -> LatencyTable:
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
    table = _table(request, id)
    return reply(table.chart().bars if isinstance(table, Table) else [])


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
