"""Measures without a lab, through a private server on loopback and an ordinary agent."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from device_agents.agent import Agent
from device_agents.measurer import Measurer
from device_agents.settings import Settings
from latency_tables.base.disk import Content
from latency_tables.errors import DeviceUnavailableError, LatlabError
from pfnas_client.client import Client, Progress, TargetChoice
from pfnas_client.home import default_database
from pfnas_client.results import Job

_LEASE_S = 8.0  # A command that was killed holds up the one that resumes it for this long.
_PATIENCE_S = 600.0  # A device may be away this long, since a hot phone takes minutes to cool.
_HAND_IN_S = 1.0  # After Ctrl-C, the agent has this long to report what it has finished.


@contextmanager
def private_server() -> Iterator[tuple[str, str]]:
    """Runs a server on this user's own database, and yields its URL and its token.

    Other users of this machine can reach its port, but they lack the token.
    """
    # These are imported late, so that `local_device` can start its measuring process first.
    from profiler_server.lab import Options
    from profiler_server.serving import running

    token = secrets.token_urlsafe(32)
    with running(default_database(), Options(owner_token=token, lease_s=_LEASE_S)) as url:
        yield url, token


@contextmanager
def local_device(**settings: Any) -> Iterator[Client]:
    """Yields a client whose `benchmark` and `build` measure on this machine.

    The settings are those of `latlab agent`, such as `runtime="tflite"` or `threads=2`.
    """
    with closing(Measurer(Settings.of(**settings))) as measurer:
        measurer.launch()  # Its imports then run while the server's do.
        with private_server() as (url, token), _LocalClient(url, token, measurer) as client:
            yield client


class _LocalClient(Client):
    """A client that does the work of its own jobs, with an agent in a thread."""

    _outage_s = 10.0  # Nobody restarts a private server, so its failures do not pass.

    def __init__(self, url: str, token: str, measurer: Measurer) -> None:
        super().__init__(url, token)
        self._url = url
        self._token = token
        self._measurer = measurer
        self._registering_agent = Agent(url, measurer, token)
        self._target_id = self._registering_agent.register().id
        self._added_models: list[str] = []

    def close(self) -> None:
        """Takes the device offline, and deletes the copies of models that this client stored.

        A lab's server may share the database. So a model that was there before stays, and so does
        one that an open job needs.
        """
        with suppress(LatlabError):
            while self._added_models:
                self.delete_model(self._added_models.pop(), unless_needed=True)
        self._registering_agent.leave()
        super().close()

    def follow(self, job: Job, progress: Progress | None = None) -> Job:
        """Works on the job, and on no other, until it is done. Returns it."""
        worker = _Worker(Agent(self._url, self._measurer, self._token), job["id"])

        def watch(current: Job) -> None:
            worker.require_working()
            if self._measurer.target.id != self._target_id:
                raise DeviceUnavailableError("the runtime changed while it measured; start again")
            if progress:
                progress({**current, "waiting_for": worker.agent.waiting_for})

        try:
            return super().follow(job, watch)
        except KeyboardInterrupt:
            worker.agent.stop()
            self._measurer.close()  # This abandons the visit in hand.
            worker.thread.join(_HAND_IN_S)
            raise
        finally:
            worker.agent.stop()

    def _send_new_model(self, model_id: str, content: Content) -> None:
        super()._send_new_model(model_id, content)
        self._added_models.append(model_id)

    def _measuring_on(self, device: str | None, target: TargetChoice) -> dict[str, Any]:
        return super()._measuring_on(device, target or self._target_id)


class _Worker:
    """Runs an agent on one job, in a thread that starts at once."""

    def __init__(self, agent: Agent, job_id: str) -> None:
        self.agent = agent
        self._failure: BaseException | None = None
        self._working_at = time.monotonic()
        self.thread = threading.Thread(target=self._work, args=(job_id,), daemon=True)
        self.thread.start()

    def require_working(self) -> None:
        """Raises whatever ended the agent, or an error if its device has been away for too long."""
        if self._failure:
            raise self._failure
        if self.agent.waiting_for is None:
            self._working_at = time.monotonic()
        elif time.monotonic() - self._working_at > _PATIENCE_S:
            raise DeviceUnavailableError(f"gave up waiting: {self.agent.waiting_for}")

    def _work(self, job_id: str) -> None:
        try:
            self.agent.run(job_id)
        except BaseException as error:
            self._failure = error
