"""Measuring without a lab: a private server on loopback, and an ordinary agent."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from device_agents.agent import Agent
from device_agents.measurer import Measurer
from device_agents.settings import Settings
from latency_tables.errors import DeviceUnavailableError, LatlabError
from latency_tables.models.loading import ModelSource
from pfnas_client.client import Client, Json, Progress, Target
from pfnas_client.home import default_database

_PATIENCE_S = 600.0  # a hot phone takes minutes to cool
_LEASE_S = 8.0  # how long a command that was killed holds up the one that resumes it


@contextmanager
def private_server() -> Iterator[tuple[str, str]]:
    """Its URL and token. Other users of this machine can reach its port, but lack the token."""
    from profiler_server.lab import Options
    from profiler_server.serving import running

    token = secrets.token_urlsafe(32)
    with running(default_database(), Options(owner_token=token, lease_s=_LEASE_S)) as url:
        yield url, token


@contextmanager
def local_device(**settings: Any) -> Iterator[Client]:
    """A client whose `benchmark` and `build` measure here. It takes the agent's options."""
    with ExitStack() as stack:
        measurer = stack.enter_context(closing(Measurer(Settings.of(**settings))))
        measurer.launch()  # its imports run while the server's do
        url, token = stack.enter_context(private_server())
        yield stack.enter_context(_LocalClient(url, token, measurer))


class _LocalClient(Client):
    def __init__(self, url: str, token: str, measurer: Measurer) -> None:
        super().__init__(url, token)
        self._url, self._token, self._measurer = url, token, measurer
        self._registrar = Agent(url, measurer, token)
        self._target = self._registrar.register().id
        self._uploaded: set[str] = set()

    def upload_model(self, model: ModelSource) -> str:
        self._uploaded.add(model_id := super().upload_model(model))
        return model_id

    def close(self) -> None:
        """The user has the files, so the database keeps no copies."""
        with suppress(LatlabError):
            while self._uploaded:
                self.delete_model(self._uploaded.pop())
        self._registrar.leave()
        super().close()

    def _on(self, device: str | None, target: Target) -> Json:
        return super()._on(device, target or self._target)

    def follow(self, job: Json, progress: Progress | None = None) -> Json:
        agent = Agent(self._url, self._measurer, self._token)
        failures: list[BaseException] = []
        working_at = time.monotonic()

        def work() -> None:
            try:
                agent.run(job["id"])
            except BaseException as error:
                failures.append(error)

        def watch(view: Json) -> None:
            nonlocal working_at
            if failures:
                raise failures[0]
            if self._measurer.target.id != self._target:
                raise DeviceUnavailableError("the runtime changed while it measured; start again")
            if agent.waiting_for is None:
                working_at = time.monotonic()
            elif time.monotonic() - working_at > _PATIENCE_S:
                raise DeviceUnavailableError(f"gave up waiting: {agent.waiting_for}")
            if progress:
                progress(view | {"waiting_for": agent.waiting_for})

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            return super().follow(job, watch)
        except KeyboardInterrupt:
            agent.stop()
            self._measurer.close()
            thread.join(1)  # it hands in what it has finished
            raise
        finally:
            agent.stop()
