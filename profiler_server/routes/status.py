"""What exists, and how the server is doing."""

import time
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import Path, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from latency_tables.spaces.builtin_spaces import describe_spaces
from profiler_server import devices
from profiler_server.lab import Lab
from profiler_server.routes.plumbing import lab_of, make_router, reply
from profiler_server.routes.shapes import DeviceView, SpaceView

router = make_router("status")


def _devices(lab: Lab) -> list[dict[str, Any]]:
    with lab.database.read() as db:
        return devices.overview(db, time.time())


@router.get("/devices", response_model=list[DeviceView])
def list_devices(request: Request) -> Response:
    """Every device that has joined, with the target its agent runs."""
    return reply(_devices(lab_of(request)))


@router.get("/spaces", response_model=list[SpaceView])
def list_spaces(request: Request) -> Response:
    """The built-in spaces, and the latest of each name that users have described."""
    return reply(describe_spaces(lab_of(request).spaces.own()))


@router.get("/spaces/{name}", response_model=dict[str, Any])
def space(request: Request, name: Annotated[str, Path(max_length=256)]) -> Response:
    """A space's whole description."""
    return reply(lab_of(request).spaces.resolve(name).spec)


@router.get("/healthz", response_model=dict[str, str])
def health(request: Request) -> Response:
    """200 while the database answers."""
    with lab_of(request).database.read() as db:
        db.execute(sa.select(1))
    return reply({"status": "ok"})


class _Collector:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab

    def collect(self) -> list[Metric]:
        lab = self._lab
        responses = CounterMetricFamily("latlab_responses", "By this server", labels=["status"])
        for status, count in sorted(lab.responses.items()):
            responses.add_metric([str(status)], count)
        gauges = {
            name: GaugeMetricFamily(f"latlab_device_{name}", text, labels=["device"])
            for name, text in (
                ("online", "Whether its agent has been heard from lately"),
                ("open_jobs", "Jobs that have not ended"),
                ("open_visits", "Visits queued or leased"),
            )
        }
        for device in _devices(lab):
            device["online"] = device["state"] != "offline"
            for name, gauge in gauges.items():
                gauge.add_metric([device["name"]], device[name])
        return [
            responses,
            CounterMetricFamily("latlab_visits", "Reported to this server", lab.reported_visits),
            GaugeMetricFamily("latlab_tables", "Stored tables", len(lab.catalogue.summaries)),
            *gauges.values(),
        ]


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> bytes:
    """For Prometheus."""
    return generate_latest(_Collector(lab_of(request)))
