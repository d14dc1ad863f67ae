"""Turns errors into responses. No other module does."""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from latency_tables.errors import STATUSES, LatlabError
from profiler_server import scratch
from profiler_server.storage.database import DiskFullError, StorageError

EXPECTED = (LatlabError, HTTPException, RequestValidationError, OSError, ClientDisconnect)
"""Any other error is a bug, and gets status 500."""

# The first kind that fits an error gives its status.
_STATUSES: dict[int, type[Exception]] = {507: DiskFullError, 503: StorageError, **STATUSES}
_SHOWN_KEY_CHARS = 60


async def answer(_: Request, error: Exception) -> Response:
    """Returns the response for one of the EXPECTED errors."""
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": _first_problem(error)}, 422)
    if isinstance(error, OSError):
        error = scratch.explain(error)
    status = next((code for code, kind in _STATUSES.items() if isinstance(error, kind)), 422)
    return JSONResponse({"detail": str(error)}, status)


def _first_problem(error: RequestValidationError) -> str:
    """Names the first field that is wrong. It leaves out the field's value, which can be huge."""
    first = error.errors()[0]
    path = first["loc"][1:] or first["loc"]
    place = ".".join(str(part)[:_SHOWN_KEY_CHARS] for part in path)
    return f"{place}: {first['msg'].removeprefix('Value error, ')}"
