"""The HTTP client."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote

import httpx
import numpy as np

from latency_tables.addresses import connection, detail
from latency_tables.errors import (
    STATUSES,
    InputError,
    LatlabError,
    MeasurementError,
    ServerError,
)
from latency_tables.spaces.space import Arch, ArchLike
from latency_tables.table import Table
from latency_tables.table_file import load_table, parse_table, table_bytes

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

    def table(self, table_id: str) -> Table:
        return parse_table(self._call("GET", f"/tables/{quote(table_id, safe='')}").content)

    def cost(
        self, device: str | None = None, space: str | None = None, target: Target = None
    ) -> Table:
        """c(α): the newest validated table, fetched once. Call it with an arch."""
        wanted = json.dumps(dict(target)) if isinstance(target, Mapping) else target
        return self.table(
            self._call("GET", "/tables/current", device=device, space=space, target=wanted).json()[
                "id"
            ]
        )

    def upload(self, table: Table | str | os.PathLike[str], device: str | None = None) -> Json:
        table = table if isinstance(table, Table) else load_table(table)
        return dict(self._call("PUT", "/tables", table_bytes(table), device=device).json())

    def latency(
        self,
        archs: Iterable[ArchLike],
        device: str | None = None,
        space: str | None = None,
        target: Target = None,
        table: str | None = None,
    ) -> list[Json]:
        """Has the server price the archs, all from one table."""
        listed, results = _listed(archs), []
        for start in range(0, len(listed), _PRICED_AT_ONCE):
            body = {"device": device, "space": space, "target": target, "table": table}
            results += self._post(
                "/latency", body | {"archs": listed[start : start + _PRICED_AT_ONCE]}
            )["results"]
            table = results[0]["table"]
        return results

    def benchmark(
        self,
        space: str,
        archs: Iterable[ArchLike],
        device: str | None = None,
        target: Target = None,
        visits: int = 5,
        fresh: bool = False,
        progress: Progress | None = None,
    ) -> list[Json]:
        """One result for each arch, in order. One that failed has an `error` and no latency."""
        body = {"space": space, "archs": _listed(archs), "visits": visits, "fresh": fresh}
        job = self._post("/benchmark", body | self._on(device, target))
        try:
            return list(self.follow(job, progress)["results"])
        except BaseException:
            if fresh:  # nobody else can be waiting for it
                with suppress(LatlabError):
                    self.cancel(job["id"])
            raise

    def build(
        self,
        space: str,
        device: str | None = None,
        target: Target = None,
        resolutions: Iterable[int] | None = None,
        seconds: float | None = None,
        progress: Progress | None = None,
    ) -> Table:
        """If interrupted, the job stays on the server, and the same call joins it again."""
        if seconds is not None and not 0 < seconds < np.inf:
            raise InputError(f"a build takes a positive number of seconds, not {seconds}")
        sizes = None if resolutions is None else list(resolutions)
        body = {"space": space, "resolutions": sizes, "seconds": seconds}
        job = self._post("/tables", body | self._on(device, target))
        return self.table(self.follow(job, progress)["table"])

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
        self, method: str, path: str, body: bytes | None = None, **query: Any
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


def _listed(archs: Iterable[ArchLike]) -> list[ArchLike]:
    if isinstance(archs, str | Mapping | Arch):
        raise InputError("expected a list of archs, and got a single one")
    return list(archs)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)
