"""Puts the routes, the web page and the guard together as one FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool

from profiler_server.guard import Guard
from profiler_server.lab import Lab
from profiler_server.routes import agents, errors, jobs, models, status, tables, targets
from profiler_server.routes.bodies import BodyMemory

_WEB = Path(__file__).with_name("web")
_PAGE_POLICY = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Returns the API's description, with the tokens that `Guard` asks for."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}, {}]}


def create_app(lab: Lab) -> FastAPI:
    """Returns the application. It starts and stops the lab's background work along with itself."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        lab.start()
        yield
        await run_in_threadpool(lab.stop)

    version = metadata.version("latlab")
    # Recent versions of FastAPI would export every request wherever OTEL variables point.
    silent: Any = {"auto_configure": False, "tracing": False, "metrics": False, "logs": False}
    app = _App(title="latlab", version=version, lifespan=lifespan, redoc_url=None, telemetry=silent)
    app.state.lab, app.state.body_memory = lab, BodyMemory()
    # Routes are tried in order, so those of lookups come first.
    for module in (tables, agents, targets, jobs, models, status):
        app.router.routes += module.router.routes
    app.mount("/web", StaticFiles(directory=_WEB))

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(_WEB / "index.html", headers=_PAGE_POLICY)

    for kind in errors.EXPECTED:
        app.add_exception_handler(kind, errors.answer)
    app.add_middleware(Guard, lab=lab)
    return app
