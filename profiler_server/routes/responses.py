"""Responses that hold little memory, however large they are and however long they take."""

import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import IO

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

JSON = "application/json"
BINARY = "application/octet-stream"

_LARGE_BYTES = 2**20
_CHUNK_BYTES = 2**18


async def send_bytes(
    content: bytes,
    status: int = 200,
    media_type: str = JSON,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Returns a response with this content. A large one waits on disk for its client to read it."""
    if len(content) < _LARGE_BYTES:
        return Response(content, status, headers, media_type)
    file = await run_in_threadpool(_spilled, content)
    return send_file(file, status, media_type, headers)


def send_file(
    file: IO[bytes],
    status: int = 200,
    media_type: str = BINARY,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Returns a response that streams the whole of an open file, and then closes it."""
    length = {"Content-Length": str(file.seek(0, 2))}

    def chunks() -> Iterator[bytes]:
        with file:
            file.seek(0)
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    return StreamingResponse(chunks(), status, {**(headers or {}), **length}, media_type)


def _spilled(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (`send_file` closes it.)
    file.write(content)
    file.flush()
    return file


class LongPoll(Response):
    """A response that does its waiting after the route has returned.

    By then the request's body has been dropped, and has given its share of memory back.
    """

    def __init__(self, respond: Callable[[Request], Awaitable[Response]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        await response(scope, receive, send)
