"""The HTTP client."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote

import httpx
import numpy as np

from latency_tables.errors import (
    STATUSES,
    InputError,
    LatlabError,
    MeasurementError,
    NotFoundError,
    ServerError,
)
from latency_tables.kernels import OPS
from latency_tables.models.graph import Shapes
from latency_tables.models.loading import ModelSource, whole_model
from latency_tables.protocol.connection import connection, detail
from latency_tables.spaces.builtin_spaces import is_space
from latency_tables.spaces.loading import SpaceLike, get_space, is_space_file
from latency_tables.spaces.space import Arch, ArchLike, Space
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import load_table, parse_table, table_bytes
from latency_tables.tables.interface import LatencyTable

Json = dict[str, Any]
Target = str | Mapping[str, Any] | None  # an id, or settings such as {"threads": 4}
Progress = Callable[[Json], None]  # is given the job, about once a second

_PRICED_AT_ONCE = 20_000
_OUTAGE_S = 120.0  # how long a job is followed through a server's restart


class Client:
    """`url` and `token` default to LATLAB_SERVER and LATLAB_TOKEN."""

    def __init__(
        self, url: str | None = None, token: str | None = None, timeout_s: float = 120
    ) -> None:
        url, token = url or os.environ.get("LATLAB_SERVER"), token or os.environ.get("LATLAB_TOKEN")
        self._http = httpx.Client(timeout=timeout_s, **connection(url, token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def devices(self) -> list[Json]:
        return list(self._call("GET", "/devices").json())

    def spaces(self) -> list[Json]:
        return list(self._call("GET", "/spaces").json())

    def tables(self) -> list[Json]:
        return list(self._call("GET", "/tables").json())

    def space(self, name: str) -> Space:
        """A built-in space, or the latest of that name that someone has sent the server."""
        return Space(self._call("GET", f"/spaces/{quote(name, safe='')}").json())

    def table(self, table_id: str) -> LatencyTable:
        return parse_table(self._call("GET", f"/tables/{quote(table_id, safe='')}").content)

    def cost(
        self, device: str | None = None, space: SpaceLike | None = None, target: Target = None
    ) -> LatencyTable:
        """c(α): the newest validated table, fetched once. Call it with an arch."""
        wanted = json.dumps(dict(target)) if isinstance(target, Mapping) else target
        is_name = space is None or (isinstance(space, str) and not is_space_file(space))
        own = None if space is None or is_name else get_space(space)
        name = own.name if own else space
        try:
            found = self._call("GET", "/tables/current", device=device, space=name, target=wanted)
        except NotFoundError:
            if own is None:
                raise
            found = self._call("GET", "/tables/current", device=device, space=OPS, target=wanted)
        table = self.table(found.json()["id"])
        if name is None or name == OPS or (own is None and isinstance(table, Table)):
            return table
        return table.on(own or self.space(str(name)))

    def upload_model(self, model: ModelSource) -> str:
        """Its id. ONNX's external data is packed in. A file the server has is not sent again."""
        model_id = hashlib.sha256(content := whole_model(model)).hexdigest()
        try:
            self._call("GET", f"/models/{model_id}")
        except NotFoundError:
            pieces = (content[at : at + 2**20] for at in range(0, len(content), 2**20))
            try:
                self._call("PUT", "/models", pieces)
            except InputError as error:
                raise InputError(
                    error if isinstance(model, bytes) else f"{model!s}: {error}"
                ) from None
        return model_id

    def delete_model(self, model_id: str) -> None:
        self._call("DELETE", f"/models/{quote(model_id, safe='')}")

    def upload(
        self, table: "LatencyTable | str | os.PathLike[str]", device: str | None = None
    ) -> Json:
        table = load_table(table) if isinstance(table, str | os.PathLike) else table
        return dict(self._call("PUT", "/tables", table_bytes(table), device=device).json())

    def latency(
        self,
        archs: Iterable[ArchLike],
        device: str | None = None,
        space: SpaceLike | None = None,
        target: Target = None,
        table: str | None = None,
    ) -> list[Json]:
        """Has the server price the archs, all from one table."""
        listed, results = _listed(archs), []
        space = None if space is None else _named(space)
        for start in range(0, len(listed), _PRICED_AT_ONCE):
            body = {"device": device, "space": space, "target": target, "table": table}
            results += self._post(
                "/latency", body | {"archs": listed[start : start + _PRICED_AT_ONCE]}
            )["results"]
            table = results[0]["table"]
        return results

    def model_latency(
        self,
        model: ModelSource,
        device: str | None = None,
        target: Target = None,
        shapes: Shapes | None = None,
        table: str | None = None,
    ) -> Json:
        """Has the server price a model file from a kernel table."""
        body = self._model(model, shapes) | {"device": device, "target": target, "table": table}
        return dict(self._post("/latency", body)["results"][0])

    def benchmark(
        self,
        space: SpaceLike,
        archs: Iterable[ArchLike],
        device: str | None = None,
        target: Target = None,
        visits: int = 5,
        fresh: bool = False,
        progress: Progress | None = None,
        per_op: bool = False,
    ) -> list[Json]:
        """One result for each arch, in order. One that failed has an `error` and no latency."""
        body = {"space": _named(space), "archs": _listed(archs)} | self._on(device, target)
        return self._measure(body | {"visits": visits, "fresh": fresh, "per_op": per_op}, progress)

    def benchmark_model(
        self,
        model: ModelSource,
        device: str | None = None,
        target: Target = None,
        shapes: Shapes | None = None,
        visits: int = 5,
        fresh: bool = False,
        progress: Progress | None = None,
        per_op: bool = False,
    ) -> Json:
        """Measures an ONNX or TFLite file. `shapes` settle its open dimensions, by input name."""
        body = self._model(model, shapes) | self._on(device, target)
        return self._measure(body | {"visits": visits, "fresh": fresh, "per_op": per_op}, progress)[
            0
        ]

    def _model(self, model: ModelSource, shapes: Shapes | None) -> Json:
        return {"model": self.upload_model(model), "shapes": shapes or {}}

    def _measure(self, body: Json, progress: Progress | None) -> list[Json]:
        job = self._post("/benchmark", body)
        try:
            results = self.follow(job, progress)["results"]
        except BaseException:
            if body["fresh"]:  # nobody else can be waiting for it
                with suppress(LatlabError):
                    self.cancel(job["id"])
            raise
        return [result | {"target": job["target"]} for result in results]

    def build(
        self,
        space: SpaceLike,
        device: str | None = None,
        target: Target = None,
        resolutions: Iterable[int] | None = None,
        seconds: float | None = None,
        progress: Progress | None = None,
        **more: Any,
    ) -> LatencyTable:
        """If interrupted, the job stays on the server, and the same call joins it again.

        With `fresh`, nothing is borrowed from earlier builds. The space "ops" is a kernel table,
        which can `cover` model files, of these `shapes`, and `extends` the latest or a given one.
        """
        body = self._order(space, device, target, resolutions, seconds, **more)
        return self.table(self.follow(self._post("/tables", body), progress)["table"])

    def plan(self, space: SpaceLike, *arguments: Any, **options: Any) -> Json:
        """What `build` would measure, given the same arguments: its `rows` and `seconds`."""
        return self._post("/tables", self._order(space, *arguments, **options) | {"dry_run": True})

    def _order(
        self,
        space: SpaceLike,
        device: str | None = None,
        target: Target = None,
        resolutions: Iterable[int] | None = None,
        seconds: float | None = None,
        cover: Iterable[ModelSource] = (),
        shapes: Shapes | None = None,
        extends: "LatencyTable | None" = None,
        fresh: bool = False,
    ) -> Json:
        if seconds is not None and not 0 < seconds < np.inf:
            raise InputError(f"a build takes a positive number of seconds, not {seconds}")
        return self._on(device, target) | {
            "space": _named(space),
            "resolutions": _resolutions(space, resolutions),
            "seconds": seconds,
            "cover": [self._model(model, shapes) for model in cover],
            "extends": extends and self.upload(extends)["id"],
            "fresh": fresh,
        }

    def job(self, job_id: str, wait_s: float = 0) -> Json:
        return dict(self._call("GET", f"/jobs/{quote(job_id, safe='')}", wait=wait_s).json())

    def cancel(self, job_id: str) -> Json:
        return dict(self._call("DELETE", f"/jobs/{quote(job_id, safe='')}").json())

    def follow(self, job: Json, progress: Progress | None = None) -> Json:
        """The job once it is done."""
        heard_at = time.monotonic()
        while job["status"] in ("queued", "running"):
            if progress:
                progress(job)
            try:
                job, heard_at = self.job(job["id"], wait_s=1), time.monotonic()
            except ServerError:
                if time.monotonic() - heard_at > _OUTAGE_S:
                    raise
                time.sleep(1)
        if job["status"] != "done":
            raise MeasurementError(job["error"] or f"job {job['id']} was {job['status']}")
        return job

    def _on(self, device: str | None, target: Target) -> Json:
        return {"device": device, "target": target}

    def _post(self, path: str, body: Json) -> Json:
        return dict(self._call("POST", path, json.dumps(body, default=_plain).encode()).json())

    def _call(
        self, method: str, path: str, body: bytes | Iterable[bytes] | None = None, **query: Any
    ) -> httpx.Response:
        given = {name: value for name, value in query.items() if value is not None}
        try:
            response = self._http.request(method, path, content=body, params=given)
        except httpx.TransportError as error:
            raise ServerError(f"no answer from {self._http.base_url}: {error}") from None
        if response.is_success:
            return response
        fallback = ServerError if response.is_server_error else LatlabError
        raise STATUSES.get(response.status_code, fallback)(
            detail(response.text) or f"the server answered {response.status_code}"
        )


def _named(space: SpaceLike) -> str | Json:
    """A name, which the server looks up, or else the whole description."""
    if isinstance(space, str) and not is_space_file(space):
        return space
    found = get_space(space)
    return found.name if is_space(found.name) else found.spec


def _resolutions(space: SpaceLike, given: Iterable[int] | None) -> list[int] | None:
    own = space.resolutions if isinstance(space, Space) else None
    return None if (chosen := own if given is None else given) is None else list(chosen)


def _listed(archs: Iterable[ArchLike]) -> list[ArchLike]:
    if isinstance(archs, str | Mapping | Arch):
        raise InputError("expected a list of archs, and got a single one")
    return list(archs)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)
