"""Receives the bodies of requests, so that no number of them can exhaust the server's memory.

Parsed, a byte of JSON can take twenty. So a body waits in a temporary file while its values are
counted, and is parsed only once those that are in memory already leave room for it.
"""

import asyncio
import gc
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import HTTPException, Request
from starlette.concurrency import run_in_threadpool
from starlette.types import Message

from latency_tables.models.loading import MAX_MODEL_BYTES
from latency_tables.tables.file import MAX_TABLE_BYTES
from profiler_server.scratch import scratch_file

MAX_BODY_BYTES = MAX_TABLE_BYTES
MAX_KEYS = 700_000
MAX_PARSED_BYTES = 180 * 2**20
"""The limit on `JsonCounter.parsed_bytes`. It admits 100,000 archs in either spelling."""

# A parsed value takes about this much, and more if it is of one of the other kinds.
_VALUE_BYTES, _NUMBER_BYTES, _STRING_BYTES, _KEY_BYTES, _CONTAINER_BYTES = 16, 32, 56, 56, 64
_DIGITS_ALIKE = bytes.maketrans(b"123456789.-+eE[:\t\r\n ", b"00000000000000,,,,,,")

_MEMORY_FOR_BODIES = 220 * 2**20
_SMALL_BODY_MEMORY, _LARGE_BODY_MEMORY = 2**20, 2**24
_SPOOLED_BYTES = 2**18
_PAUSE_S = 0.05
_FORM_OVERHEAD_BYTES = 2**16


class JsonCounter:
    """Counts the parts of a JSON text as it arrives, without parsing it."""

    def __init__(self) -> None:
        self.size = self.keys = 0
        self._commas = self._long_numbers = self._containers = self._quotes = 0
        self._ends_in_backslash = False

    def add(self, chunk: bytes) -> None:
        """Counts the next chunk of the text."""
        self.size += len(chunk)
        if self._ends_in_backslash:
            chunk = b"\\" + chunk
        unescaped = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._ends_in_backslash = unescaped.endswith(b"\\")
        # The parts between quotes lie outside and inside strings by turns.
        parts = unescaped.split(b'"')
        outside = b"".join(parts[self._quotes % 2 :: 2])
        self._quotes += len(parts) - 1
        self._commas += outside.count(b",")
        self._containers += outside.count(b"[") + outside.count(b"{")
        # Python shares its small integers, so a number of one digit takes no memory of its own.
        self._long_numbers += outside.translate(_DIGITS_ALIKE).count(b",00")
        self.keys += outside.count(b":")

    @property
    def parsed_bytes(self) -> int:
        """About the memory that the values take once they are parsed, apart from their text."""
        return (
            _VALUE_BYTES * self._commas
            + _NUMBER_BYTES * self._long_numbers
            + _STRING_BYTES * (self._quotes // 2)
            + _KEY_BYTES * self.keys
            + _CONTAINER_BYTES * self._containers
        )

    def require_within_limits(self) -> None:
        """Refuses the request if the text so far has too many parts."""
        if self.keys > MAX_KEYS:
            raise HTTPException(413, f"a body may have at most {MAX_KEYS:,} keys")
        if self.parsed_bytes > MAX_PARSED_BYTES:
            raise HTTPException(
                413, f"a body's values may take at most {MAX_PARSED_BYTES >> 20} MB once parsed"
            )


class BodyMemory:
    """The memory that the JSON bodies of all requests share."""

    def __init__(self) -> None:
        self._used = 0
        self._freed, self._next_to_parse = asyncio.Event(), asyncio.Lock()

    @asynccontextmanager
    async def holding(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Receives a JSON text, and gives it once there is room to parse and use it."""
        counter = JsonCounter()
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as file:
            async for chunk in chunks:
                counter.add(chunk)
                counter.require_within_limits()
                file.write(chunk)
            file.seek(0)
            async with self._reserved(2 * counter.size + counter.parsed_bytes):
                yield file.read()

    @asynccontextmanager
    async def _reserved(self, size: int) -> AsyncIterator[None]:
        """Waits until a body fits, or is the only one. A small body never waits."""
        if size < _SMALL_BODY_MEMORY:
            yield
            return
        while self._used and self._used + size > _MEMORY_FOR_BODIES:
            self._freed.clear()
            await self._freed.wait()
        self._used += size
        try:
            # Parsing holds up the event loop, so quick requests get their turn between two bodies.
            async with self._next_to_parse:
                await asyncio.sleep(_PAUSE_S if size > _LARGE_BODY_MEMORY else 0)
            yield
        finally:
            # The request's task still refers to the body, until it next gives way to the loop.
            asyncio.get_running_loop().call_later(_PAUSE_S, self._release, size)

    def _release(self, size: int) -> None:
        if size > _LARGE_BODY_MEMORY:
            gc.collect()  # An error's traceback can hold the parsed body in a cycle.
        self._used -= size
        self._freed.set()


def limited_to_body(request: Request) -> Request:
    """Returns the request with a body that is refused once it is longer than a table may be."""
    return _limited(request, MAX_BODY_BYTES, f"a body may be at most {MAX_BODY_BYTES >> 20} MB")


def limited_to_model(request: Request, is_form: bool = False) -> Request:
    """Returns the request with a body that is refused once it is longer than a model may be."""
    limit = MAX_MODEL_BYTES + (_FORM_OVERHEAD_BYTES if is_form else 0)
    return _limited(request, limit, f"a model may be at most {MAX_MODEL_BYTES >> 20} MB")


def _limited(request: Request, limit: int, problem: str) -> Request:
    """Returns a request that fails with 413 once its body is known to exceed `limit` bytes."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, problem)
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise HTTPException(413, problem)
        return message

    return Request(request.scope, receive)


@asynccontextmanager
async def saved(chunks: AsyncIterator[bytes]) -> AsyncIterator[Path]:
    """Writes a body to a temporary file, and lends its path."""
    with scratch_file() as path:
        with path.open("wb") as file:
            async for chunk in chunks:
                await run_in_threadpool(file.write, chunk)
        yield path
