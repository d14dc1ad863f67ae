"""The check that every request passes first: who is asking, and from where."""

import re
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latency_tables.protocol.connection import is_loopback
from profiler_server import tokens
from profiler_server.lab import Lab

_PUBLIC_PATHS = ("/", "/healthz", "/docs", "/openapi.json")


class Guard:
    """Middleware that admits callers, puts them in `scope["caller"]`, and counts statuses."""

    def __init__(self, app: ASGIApp, lab: Lab) -> None:
        self._app, self._lab = app, lab

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._lab.responses[message["status"]] += 1
            await send(message)

        try:
            scope["caller"] = self._caller(scope["path"], Headers(scope=scope))
        except HTTPException as refusal:
            response = JSONResponse(
                {"detail": refusal.detail}, refusal.status_code, refusal.headers
            )
            return await response(scope, receive, count_and_send)
        return await self._app(scope, receive, count_and_send)

    def _caller(self, path: str, headers: Headers) -> tokens.Caller | None:
        """Returns who is asking, or None for a public path. It raises to refuse the request."""
        callers = self._lab.callers
        needs_no_token = callers is None and not self._lab.options.exposed
        # A site can point its own name at 127.0.0.1, but it cannot change the Host header.
        if needs_no_token and not _names_loopback(headers.get("host", "")):
            raise HTTPException(403, "without tokens this server answers only as localhost")
        if path in _PUBLIC_PATHS or path.startswith("/web/"):
            return None
        if needs_no_token:
            _require_same_site(headers)
            return tokens.ANYONE

        caller = _bearer(headers, callers or {})
        is_for_agents = path.startswith("/agent/")
        if is_for_agents and not caller.is_agent:
            raise HTTPException(403, "a client's token cannot take work or post measurements")
        if not is_for_agents and not caller.is_client:
            raise HTTPException(403, "an agent's token can only take work and report it")
        return caller


def _bearer(headers: Headers, callers: dict[str, tokens.Caller]) -> tokens.Caller:
    """Returns the caller whose token a request bears."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    caller = callers.get(tokens.hashed(token.strip()))
    if caller is None or scheme.lower() != "bearer":
        raise HTTPException(
            401,
            "this server needs a valid token: set LATLAB_TOKEN, or send "
            "'Authorization: Bearer TOKEN'",
            headers={"WWW-Authenticate": "Bearer"},
        )
    return caller


def _require_same_site(headers: Headers) -> None:
    """Refuses a request that a browser has sent for another site's page."""
    origin = headers.get("origin")
    is_other_origin = origin and origin.partition("://")[2] != headers.get("host")
    if is_other_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise HTTPException(403, "a page from another site may not use this server")


@lru_cache(maxsize=64)
def _names_loopback(host: str) -> bool:
    return is_loopback(re.sub(r":\d+$", "", host.lower()).strip("[]"))
