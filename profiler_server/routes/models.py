"""Storing users' model files."""

import tempfile
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from profiler_server.routes.plumbing import Id, lab_of, make_router, reply
from profiler_server.routes.shapes import ModelView

router = make_router("models")

_FILE: dict[str, Any] = {
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}}
}


@router.put(
    "/models",
    status_code=201,
    response_model=ModelView,
    openapi_extra={"requestBody": {"required": True, "content": _FILE}},
)
async def upload(request: Request) -> Response:
    """Stores an ONNX or TFLite file until a day after its last use. Its id is its SHA-256."""
    with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
        with (path := Path(folder) / "model").open("wb") as file:
            async for piece in request.stream():
                file.write(piece)
        model = await run_in_threadpool(lab_of(request).uploads.store, path)
    return reply(_view(model), 201)


@router.get("/models/{id}", response_model=ModelView)
def describe(request: Request, id: Id) -> Response:
    """Whether a model is stored, and its inputs. An open dimension is text."""
    return reply(_view(lab_of(request).uploads.find(id)))


@router.delete("/models/{id}", status_code=204)
def delete(request: Request, id: Id, unless_needed: bool = False) -> None:
    """Deletes a model. Its results stay, and its visits that are still to come fail."""
    lab_of(request).uploads.delete(id, unless_needed)


def _view(model: Any) -> dict[str, Any]:
    return {
        "id": model.id,
        "format": model.format,
        "bytes": model.size,
        "inputs": dict(model.inputs),
    }
