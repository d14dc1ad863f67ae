"""An agent's connection to its server, which outlasts the server's absences."""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path

import httpx

from latency_tables.errors import DeviceUnavailableError, LatlabError, MeasurementError
from latency_tables.protocol.connection import connection, detail
from latency_tables.protocol.logs import escaping_logger
from latency_tables.protocol.messages import Message

log = escaping_logger("latlab.agent")

_TIMEOUT_S = 480.0  # The server may take minutes over a very large report or model.
_CONNECT_TIMEOUT_S = 10.0
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 15.0
# Status 500 is a fault that one request may provoke for ever. Other failures are the server's own.
_TRIES_ON_FAULT = 3


class RefusedError(LatlabError):
    """The server has answered a request, and would not carry it out."""

    def __init__(self, response: httpx.Response) -> None:
        self.status, self.reason = response.status_code, detail(response.text)
        super().__init__(f"the server refused this agent: {self.reason}")

    @property
    def is_about_agent(self) -> bool:
        """Whether the agent itself is refused, so that no other request would fare better."""
        return self.status in (401, 403, 409)


class ServerLink:
    """Sends an agent's requests. Its retries end once `stopping` is set."""

    def __init__(self, server: str, token: str | None, stopping: threading.Event) -> None:
        timeout = httpx.Timeout(_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S)
        self._http = httpx.Client(timeout=timeout, **connection(server, token))
        self._stopping = stopping

    def post(self, path: str, message: Message, timeout_s: float = _TIMEOUT_S) -> httpx.Response:
        """Returns the server's answer, or raises RefusedError.

        It keeps trying while the server is away or busy, so that finished results are never lost.
        """
        content, headers = message.model_dump_json(), {"Content-Type": "application/json"}
        timeout = httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        delay_s, faults = _FIRST_BACKOFF_S, 0
        while True:
            try:
                response = self._http.post(path, content=content, headers=headers, timeout=timeout)
            except httpx.TransportError as error:
                problem = str(error)
            else:
                if response.is_success:
                    return response
                if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
                    faults += 1
                is_busy = response.status_code == httpx.codes.TOO_MANY_REQUESTS
                if faults == _TRIES_ON_FAULT or not (response.is_server_error or is_busy):
                    raise RefusedError(response)
                problem = f"status {response.status_code}: {detail(response.text)}"
            if self._stopping.is_set():
                raise DeviceUnavailableError("the agent is stopping")
            address = self._http.base_url.netloc.decode()  # This leaves out any password.
            log.warning("no answer from %s (%s); trying again", address, problem)
            self._stopping.wait(delay_s)
            delay_s = min(2 * delay_s, _MAX_BACKOFF_S)

    def try_once(self, method: str, path: str, timeout_s: float) -> int | None:
        """Sends a request with no body. Returns its status, or None if the server is away."""
        with suppress(httpx.TransportError):
            return self._http.request(method, path, timeout=timeout_s).status_code
        return None

    def download(self, model_id: str, path: Path) -> None:
        """Saves a user's model to a path, and checks that it has arrived whole."""
        checksum = hashlib.sha256()
        try:
            with (
                self._http.stream("GET", f"/agent/models/{model_id}") as response,
                path.open("wb") as file,
            ):
                if response.is_client_error:
                    raise MeasurementError(detail(response.read().decode(errors="replace")))
                for piece in response.iter_bytes():
                    checksum.update(piece)
                    file.write(piece)
        except httpx.TransportError as error:
            raise DeviceUnavailableError(f"the model did not arrive: {error}") from None
        except OSError as error:
            raise MeasurementError(f"the agent cannot save the model: {error.strerror}") from None
        if checksum.hexdigest() != model_id:
            raise DeviceUnavailableError("the model did not arrive whole")
