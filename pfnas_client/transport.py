"""Sends requests to a latlab server, and turns its refusals back into latlab's errors."""

import json
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np

from latency_tables.errors import STATUSES, LatlabError, ServerError
from latency_tables.protocol.connection import connection, detail


class Transport:
    """A pool of connections to one server."""

    def __init__(self, url: str | None, token: str | None, timeout_s: float) -> None:
        self._http = httpx.Client(timeout=timeout_s, **connection(url, token))

    def close(self) -> None:
        """Closes the connections."""
        self._http.close()

    def send(
        self, method: str, path: str, body: bytes | Iterable[bytes] | None = None, **query: Any
    ) -> httpx.Response:
        """Returns a successful response, or raises. A parameter that is None is left out."""
        given = {name: value for name, value in query.items() if value is not None}
        try:
            response = self._http.request(method, path, content=body, params=given)
        except httpx.RequestError as error:
            raise ServerError(f"no answer from {self._http.base_url}: {error}") from None
        if response.is_success:
            return response
        other_error = ServerError if response.is_server_error else LatlabError
        error_type = STATUSES.get(response.status_code, other_error)
        raise error_type(detail(response.text) or f"the server answered {response.status_code}")

    def ask(self, method: str, path: str, body: bytes | None = None, **query: Any) -> Any:
        """Does what `send` does, and returns the JSON of the response."""
        response = self.send(method, path, body, **query)
        try:
            return response.json()
        except ValueError:
            raise ServerError(
                f"{self._http.base_url} did not answer in JSON; is it a latlab server?"
            ) from None

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """Posts a body as JSON, and returns the JSON of the response."""
        return self.ask("POST", path, json.dumps(body, default=_as_json).encode())


def item_path(collection: str, name: str) -> str:
    """Returns the path of one item, such as /tables/ID, whatever characters its name has."""
    return f"/{collection}/{quote(name, safe='')}"


def _as_json(value: Any) -> Any:
    """Converts what `json` cannot: NumPy's values, other mappings, and an `Arch` to its text."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)
