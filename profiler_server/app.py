"""The FastAPI application, and the one place where errors become statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool

from latency_tables.errors import STATUSES, LatlabError
from profiler_server.guard import Guard
from profiler_server.lab import Lab
from profiler_server.routes import agents, jobs, models, status, tables
from profiler_server.storage.database import Database

_WEB = Path(__file__).with_name("web")
_PAGE_POLICY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}, {}]}


def create_app(lab: Lab) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        lab.start()
        yield
        await run_in_threadpool(lab.stop)

    app = _App(
        title="latlab", version=metadata.version("latlab"), lifespan=lifespan, redoc_url=None
    )
    app.state.lab = lab
    for module in (tables, agents, jobs, models, status):  # tried in order: /latency is first
        app.router.routes += module.router.routes
    app.mount("/web", StaticFiles(directory=_WEB))

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(_WEB / "index.html", headers=_PAGE_POLICY)

    for kind in (LatlabError, RequestValidationError, sa.exc.OperationalError, sa.exc.TimeoutError):
        app.add_exception_handler(kind, _problem)
    app.add_middleware(Guard, lab=lab)
    return app


async def _problem(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # The input is left out: it can be huge.
        first = error.errors()[0]
        where = ".".join(str(part)[:60] for part in first["loc"][1:] or first["loc"])
        status_code, detail = 422, f"{where}: {first['msg'].removeprefix('Value error, ')}"
    elif isinstance(error, LatlabError) and not Database.is_outage(error):
        status_code = next(
            (code for code, kind in STATUSES.items() if isinstance(error, kind)), 422
        )
        detail = str(error)
    else:
        status_code, detail = 503, "the database is away; try again"
    return JSONResponse({"detail": detail}, status_code)
