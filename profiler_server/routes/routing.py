"""What all routes share: strict reading of queries, and bodies that are held within limits."""

import gc
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import pydantic_core
from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.protocol.messages import MAX_WAIT_S
from profiler_server.lab import Lab
from profiler_server.routes import bodies, errors, forms
from profiler_server.views import Problem

Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_S, description="Seconds to wait for the end")]
Id = Annotated[str, Path(pattern=r"^[A-Za-z0-9-]{1,64}$")]
Handler = Callable[[Request], Coroutine[Any, Any, Response]]

_LARGE_BODY_BYTES = 2**15
_PROBLEMS = {
    400: "The body is not JSON",
    401: "No valid token",
    403: "Not allowed for this caller",
    404: "No such device, space, job or table; the detail lists what exists",
    409: "Several things fit; the detail lists them",
    413: "The body is past a limit",
    422: "Bad input; the detail names it",
    429: "The queue is full, or the server is busy",
    503: "The database is away or damaged",
    507: "The server's disk is full",
}


def make_router(tag: str) -> APIRouter:
    """Returns a router for one section of the API."""
    problems: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem, "description": text} for status, text in _PROBLEMS.items()
    }
    return APIRouter(route_class=_StrictRoute, tags=[tag], responses=problems)


def lab_of(request: Request) -> Lab:
    """Returns the state of the server that a request has reached."""
    lab: Lab = request.app.state.lab
    return lab


async def has_large_body(request: Request) -> bool:
    """Says whether a request's JSON is so long that any work on it belongs in the sandbox."""
    return len(await request.body()) > _LARGE_BODY_BYTES


def file_body(media_type: str) -> dict[str, Any]:
    """Returns the OpenAPI description of a body that a route reads as a file."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"required": True, "content": content}}


class _StrictRoute(APIRoute):
    """A route that checks a request's query and receives its body, before FastAPI reads them."""

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()
        known = {parameter.alias for parameter in self.dependant.query_params}

        async def handle_strictly(request: Request) -> Response:
            _require_known_once(request, known)
            if self.body_field is None:
                return await handle(request)
            if forms.is_form(request):
                chunks = forms.as_json(lab_of(request), request)
            else:
                chunks = bodies.limited_to_body(request).stream()
            memory: bodies.BodyMemory = request.app.state.body_memory
            async with memory.holding(chunks) as content:
                try:
                    return await handle(_JsonRequest(request.scope, request.receive, content))
                except errors.EXPECTED as error:
                    # An error refers to the parsed body, so it must not outlive the body's turn.
                    return await errors.answer(request, error)

        return handle_strictly


def _require_known_once(request: Request, known: set[str]) -> None:
    """Refuses a stray parameter. A misspelt `threads=4` must not be answered for another target."""
    names = [name for name, _ in request.query_params.multi_items()]
    for name in names:
        if name not in known:
            raise InputError(
                f"unknown parameter {excerpt(name)}; there are {listing(sorted(known))}"
            )
        if names.count(name) > 1:
            raise InputError(f"give one {name}; it is given {names.count(name)} times")


class _JsonRequest(Request):
    """A request whose body has arrived. It counts as JSON, so that `curl -d` needs no header."""

    def __init__(self, scope: Scope, receive: Receive, content: bytes) -> None:
        super().__init__({**scope, "headers": [(b"content-type", b"application/json")]}, receive)
        self._content = content

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        # Parsing makes no garbage, and looking for some would take longer than the parsing does.
        gc.disable()
        try:
            # Unlike the standard library's parser, this one stops at 200 levels of nesting. Its
            # cache of strings would keep scattered pages of a large body from being given back.
            return pydantic_core.from_json(self._content, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise HTTPException(400, f"the body is not JSON: {error}") from None
        finally:
            gc.enable()
