"""Users' models, kept in the database so that every server can hand them to an agent."""

import hashlib
import json
import tempfile
import time
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from latency_tables.errors import BusyError, InputError, NotFoundError, excerpt
from latency_tables.models.graph import ModelGraph, Shapes, is_open, settle_shapes
from latency_tables.protocol.messages import Upload
from latency_tables.protocol.target import Target
from profiler_server import confined, queue
from profiler_server.storage.database import Database, upsert
from profiler_server.storage.schema import jobs, model_pieces, models

KEPT_S = 86_400.0  # after its last use
MAX_STORED_BYTES = 20 * 2**30
_PIECE_BYTES = 4 * 2**20
_GRAPHS_IN_MEMORY = 32

Stored = sa.Row[Any]


class Uploads:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._graph = lru_cache(maxsize=_GRAPHS_IN_MEMORY)(self._read_graph)

    def store(self, file: Path) -> Stored:
        with file.open("rb") as content:
            model_id, size = hashlib.file_digest(content, "sha256").hexdigest(), content.tell()
        try:
            return self.find(model_id)
        except NotFoundError:
            pass
        try:
            model_format, inputs = confined.run("inputs", file)
        except InputError as error:
            raise InputError(f"the model is refused: {error}") from None
        with self._database.read() as db:
            if (db.scalar(sa.select(sa.func.sum(models.c.size))) or 0) + size > MAX_STORED_BYTES:
                raise BusyError(
                    f"the server holds its limit of {MAX_STORED_BYTES >> 30} GB of models; "
                    "DELETE /models/{id} makes room"
                )
        # The row comes first, so that the pieces of an upload that stops halfway are swept too.
        row = {"id": model_id, "size": size, "inputs": list(inputs.items()), "used_at": time.time()}
        with self._database.write() as db:
            upsert(db, models, [row | {"format": ""}], replace=False)
        with file.open("rb") as content:  # a piece at a time, which lets other writers in
            for number, piece in enumerate(iter(partial(content.read, _PIECE_BYTES), b"")):
                with self._database.write() as db:
                    place = {"model_id": model_id, "number": number}
                    upsert(db, model_pieces, [place | {"content": piece}], replace=False)
        with self._database.write() as db:
            upsert(db, models, [row | {"format": model_format}])
        return self.find(model_id)

    def find(self, model_id: str) -> Stored:
        """Which counts as using it."""
        with self._database.write() as db:
            used = sa.update(models).where(models.c.id == model_id, models.c.format != "")
            found = db.execute(used.values(used_at=time.time()).returning(models)).first()
        if found is None:
            raise NotFoundError(
                f"unknown model {excerpt(model_id)}; PUT /models stores a file and gives its id"
            )
        return found

    def pieces(self, model: Stored) -> Iterator[bytes]:
        c = model_pieces.c
        for number in range(-(-model.size // _PIECE_BYTES)):
            with self._database.read() as db:
                piece = db.scalar(
                    sa.select(c.content).where(c.model_id == model.id, c.number == number)
                )
            yield bytes(piece or b"")

    def graph(self, model_id: str, shapes: Shapes, batch: int) -> ModelGraph:
        return self._graph(model_id, json.dumps(shapes, sort_keys=True), batch)

    def _read_graph(self, model_id: str, shapes: str, batch: int) -> ModelGraph:
        with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
            with (path := Path(folder) / "model").open("wb") as file:
                file.writelines(self.pieces(self.find(model_id)))
            plain = confined.run("graph", path, shapes=json.loads(shapes), batch=batch)
        return ModelGraph.from_plain(plain)

    def delete(self, model_id: str, unless_needed: bool = False) -> None:
        names_it = sa.cast(jobs.c.request, sa.Text).contains(model_id)
        is_needed = sa.select(sa.exists().where(jobs.c.status.in_(queue.OPEN), names_it))
        with self._database.write() as db:
            if unless_needed and db.scalar(is_needed):
                return
            db.execute(sa.delete(model_pieces).where(model_pieces.c.model_id == model_id))
            db.execute(sa.delete(models).where(models.c.id == model_id))

    def sweep(self, now: float) -> None:
        """Deletes those that have been unused for a day, unless an open job names them."""
        names_it = sa.cast(jobs.c.request, sa.Text).contains(models.c.id)
        wanted = sa.exists().where(jobs.c.status.in_(queue.OPEN), names_it)
        with self._database.read() as db:
            unused = sa.select(models.c.id).where(models.c.used_at < now - KEPT_S, ~wanted)
            stale = list(db.scalars(unused))
        for model_id in stale:
            self.delete(model_id)


def for_agent(model: Stored, shapes: Shapes, target: Target) -> tuple[Upload, dict[str, list[int]]]:
    """A `messages.Upload`, once the target is known to run it, and the shape of every input."""
    if (runs := target.abilities.model_format) != model.format:
        raise InputError(
            f"the model is {model.format}, and {target.device} runs {target.runtime}, "
            f"which takes {f'{runs} files' if runs else 'archs only'}"
        )
    declared, batch = dict(model.inputs), target.batch
    settled = {name: list(dims) for name, dims in settle_shapes(declared, shapes, batch).items()}
    if batch != 1 and all(dims[:1] != [batch] for dims in settled.values()):
        raise InputError(f"the target is of batch {batch}, and no input of the model is: {settled}")
    return Upload(
        id=model.id, shapes=settled if any(map(is_open, declared.values())) else {}
    ), settled
