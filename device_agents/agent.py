"""The lease loop: dial out, take a batch of work, measure it, report."""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from device_agents.measurer import Measurer
from latency_tables.errors import DeviceUnavailableError, LatlabError, MeasurementError
from latency_tables.protocol import messages
from latency_tables.protocol.connection import connection, detail
from latency_tables.protocol.target import Target

log = logging.getLogger("latlab.agent")

_TURN_S = 2.0  # how long one lease should take: the wait that a build imposes on other jobs
_POLL_S = 10.0
_MAX_BACKOFF_S = 15.0


class Agent:
    def __init__(self, server: str, measurer: Measurer, token: str | None = None) -> None:
        self._http = httpx.Client(timeout=_POLL_S + 60, **connection(server, token))
        self._measurer = measurer
        measurer.fetch = lambda request: self._post("/agent/model", request).content
        measurer.download = self._download
        self._stopping = threading.Event()
        self._registered: str | None = None
        self._batch = 1
        self._pause_s = 0.0
        self.waiting_for: str | None = None

    def register(self) -> Target:
        """Starts the runtime, which may refuse its settings, and tells the server of its target."""
        target = self._measurer.start()
        if target.id != self._registered:
            self._post(
                "/agent/targets", messages.Registration(protocol=messages.PROTOCOL, target=target)
            )
            self._registered = target.id
            log.info("%s is target %s", target.device, target.id)
        return target

    def run(self, job: str | None = None) -> None:
        """Works until stopped; on one job alone, if one is named."""
        while not self._stopping.is_set():
            try:
                self._take_turn(job)
            except DeviceUnavailableError as error:
                if self._stopping.is_set():
                    return
                if self.waiting_for is None:
                    log.warning("waiting: %s", error)
                self.waiting_for = str(error)
                self._pause_s = min(2 * self._pause_s + 0.25, _MAX_BACKOFF_S / 3)
                self._stopping.wait(self._pause_s)

    def stop(self) -> None:
        """Takes no more work. Closing the measurer as well abandons the item in hand."""
        self._stopping.set()

    def leave(self) -> None:
        """Tells the server, if it is there, not to count on this agent."""
        if self._registered:
            with suppress(httpx.TransportError):
                self._http.delete(f"/agent/targets/{self._registered}", timeout=3)

    def _take_turn(self, job: str | None) -> None:
        target = self.register().id
        request = messages.LeaseRequest(
            target=target, job=job, max_items=self._batch, wait_s=_POLL_S
        )
        response = self._post("/agent/leases", request, allow=404)
        if response.status_code == 404:  # the server has a new database
            self._registered = None
        if response.status_code != 200:
            return
        lease = messages.Lease.model_validate_json(response.content)
        began, finished, away = time.monotonic(), [], None
        try:
            with self._heartbeat(lease) as lost:
                for item in lease.items:
                    finished.append((self._measurer.measure(item), time.monotonic()))
                    self.waiting_for, self._pause_s = None, 0.0
                    if (
                        lost.is_set()
                        or self._stopping.is_set()
                        or time.monotonic() - began > 1.5 * _TURN_S
                    ):
                        break
        except DeviceUnavailableError as error:
            away = None if self._stopping.is_set() else str(error)
            raise
        except KeyboardInterrupt:
            self.stop()  # one try at handing in what is finished
            raise
        finally:
            self._report(lease, finished, away)
        pace_s = (time.monotonic() - began) / len(finished)
        self._batch = max(1, min(int(_TURN_S / pace_s), 8 * self._batch, messages.MAX_LEASE_ITEMS))

    def _report(
        self,
        lease: messages.Lease,
        finished: list[tuple[messages.Outcome, float]],
        away: str | None,
    ) -> None:
        for outcome, at in finished:
            outcome.age_s = time.monotonic() - at
            if outcome.error:
                log.warning("item %d failed: %s", outcome.item, outcome.error)
        report = messages.Report(outcomes=[outcome for outcome, _ in finished], waiting_for=away)
        self._post(f"/agent/leases/{lease.token}/report", report)

    def _download(self, model_id: str, path: Path) -> None:
        checksum = hashlib.sha256()
        try:
            with (
                self._http.stream("GET", f"/agent/models/{model_id}") as reply,
                path.open("wb") as file,
            ):
                if reply.is_client_error:
                    raise MeasurementError(detail(reply.read().decode()))
                for piece in reply.iter_bytes():
                    checksum.update(piece)
                    file.write(piece)
        except httpx.TransportError as error:
            raise DeviceUnavailableError(f"the model did not arrive: {error}") from None
        except OSError as error:
            raise MeasurementError(f"the agent cannot save the model: {error.strerror}") from None
        if checksum.hexdigest() != model_id:
            raise DeviceUnavailableError("the model did not arrive whole")

    @contextmanager
    def _heartbeat(self, lease: messages.Lease) -> Iterator[threading.Event]:
        done, lost = threading.Event(), threading.Event()

        def beat() -> None:
            while not done.wait(lease.lease_s / 3):
                with suppress(httpx.TransportError):
                    if self._http.post(f"/agent/leases/{lease.token}/heartbeat").status_code == 409:
                        lost.set()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield lost
        finally:
            done.set()

    def _post(self, path: str, message: messages.Message, allow: int = 200) -> httpx.Response:
        """Keeps trying while the server is away, so that finished results are never dropped."""
        delay_s = 0.1
        while True:
            try:
                response = self._http.post(path, json=message.model_dump())
            except httpx.TransportError as error:
                problem = str(error)
            else:
                if response.status_code < 400 or response.status_code == allow:
                    return response
                if response.status_code < 500:
                    raise LatlabError(f"the server refused this agent: {detail(response.text)}")
                problem = f"status {response.status_code}"
            if self._stopping.is_set():
                raise DeviceUnavailableError("the agent is stopping")
            log.warning("no answer from %s (%s); trying again", self._http.base_url, problem)
            self._stopping.wait(delay_s)
            delay_s = min(2 * delay_s, _MAX_BACKOFF_S)
