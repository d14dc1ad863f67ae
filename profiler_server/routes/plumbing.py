"""What all routes share: strict reading of requests, and quick JSON replies."""

import inspect
import pathlib
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

import pydantic_core
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.types import Message

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.protocol.messages import MAX_WAIT_S
from profiler_server.lab import Lab
from profiler_server.routes.shapes import Problem

Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_S, description="Seconds to wait for the end")]
Id = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]

_PROBLEMS = {
    400: "The body is not JSON",
    401: "No valid token",
    403: "Not allowed for this caller",
    404: "No such device, space, job or table; the detail lists what exists",
    409: "Several things fit; the detail lists them",
    413: "The body is past a limit",
    422: "Bad input; the detail names it",
    429: "The queue is full",
    503: "The database is away",
}


class _Request(Request):
    async def json(self) -> Any:
        try:  # this parser stops at 200 levels of nesting
            return pydantic_core.from_json(await self.body(), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"the body is not JSON: {error}") from None


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()
        if (
            inspect.iscoroutinefunction(self.endpoint)
            and len(inspect.signature(self.endpoint).parameters) == 1
        ):
            handle = self.endpoint  # it takes only the request, so there is nothing to resolve
        declared = (self.openapi_extra or {}).get("parameters", [])
        known = {*_query_names(self.dependant), *(parameter["name"] for parameter in declared)}

        async def strictly(request: Request) -> Response:
            # An arch has 45 escaped separators, and Python decodes each on its own.
            query = request.scope["query_string"].replace(b"%2C", b",").replace(b"%3A", b":")
            request.scope["query_string"] = query.replace(b"%40", b"@")
            request = _Request(request.scope, request.receive)
            # A misspelt `threads=4` must not be answered for some other target.
            for name in request.query_params.keys() - known:
                raise InputError(
                    f"unknown parameter {excerpt(name)}; there are {listing(sorted(known))}"
                )
            return await handle(await _from_form(request) if request.scope["form"] else request)

        return strictly


async def _from_form(request: Request) -> Request:
    """A form's file is stored, and the request goes on as if it were JSON with that id."""
    if (request.method, request.url.path) not in (("POST", "/benchmark"), ("POST", "/latency")):
        raise InputError("only POST /benchmark and POST /latency take a form")
    fields: dict[str, Any] = {}
    async with request.form(max_files=1, max_fields=32) as form:
        for name, value in form.items():
            if name == "model" and isinstance(value, str) and len(value) != 64:
                raise InputError("model: send the file itself (for curl, model=@FILE), or its id")
            if isinstance(value, str):
                fields[name] = value
                with suppress(ValueError):
                    fields[name] = (
                        pydantic_core.from_json(value) if value[:1] in ("{", "[") else value
                    )
                continue
            with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
                with (path := pathlib.Path(folder) / "model").open("wb") as file:
                    await run_in_threadpool(shutil.copyfileobj, value.file, file)
                fields[name] = (await run_in_threadpool(lab_of(request).uploads.store, path)).id

    async def receive() -> Message:
        return {"type": "http.request", "body": pydantic_core.to_json(fields)}

    return _Request(
        {**request.scope} | {"headers": [(b"content-type", b"application/json")]}, receive
    )


def _query_names(dependant: Dependant) -> Iterator[str]:
    return (parameter.alias for parameter in dependant.query_params)


def make_router(tag: str) -> APIRouter:
    problems: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem, "description": text} for status, text in _PROBLEMS.items()
    }
    return APIRouter(route_class=_Route, tags=[tag], responses=problems)


def lab_of(request: Request) -> Lab:
    lab: Lab = request.app.state.lab
    return lab


def reply(content: Any, status: int = 200) -> Response:
    return Response(pydantic_core.to_json(content), status, media_type="application/json")
