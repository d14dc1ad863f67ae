"""What every request passes first: who is asking, from where, and how much they send."""

import re
from functools import lru_cache

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latency_tables.models.loading import MAX_MODEL_BYTES
from latency_tables.protocol.connection import is_loopback
from latency_tables.tables.file import MAX_TABLE_BYTES
from profiler_server import tokens
from profiler_server.lab import Lab

MAX_BODY_BYTES = MAX_TABLE_BYTES
# Parsed, a byte of JSON can take a hundred of memory. These keep a body under 250 MB.
MAX_CONTAINERS, MAX_VALUES = 600_000, 6_000_000

_FORM_BYTES = 2**16  # beside its file
_PUBLIC = ("/", "/healthz", "/docs", "/openapi.json")
_FOREIGN = "a page from another site may not use this server"


class _RefusedError(Exception):
    pass


class Guard:
    def __init__(self, app: ASGIApp, lab: Lab) -> None:
        self._app, self._lab = app, lab

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._lab.responses[message["status"]] += 1
            await send(message)

        headers = dict(scope["headers"])
        try:
            scope["caller"] = self._caller(scope, headers)
            scope["form"] = headers.get(b"content-type", b"").lower().startswith(b"multipart/form")
            if scope["form"] or (scope["method"], scope["path"]) == ("PUT", "/models"):
                receive = _streamed(headers, receive)
            elif scope["method"] in ("POST", "PUT"):
                receive = await _buffered(headers, receive)
                # Any other body is JSON, so `curl -d` needs no header. Browsers were checked above.
                scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
        except _RefusedError as refusal:
            status, detail = refusal.args
            extra = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            return await JSONResponse({"detail": detail}, status, extra)(scope, receive, counted)
        return await self._app(scope, receive, counted)

    def _caller(self, scope: Scope, headers: dict[bytes, bytes]) -> tokens.Caller | None:
        path, callers = scope["path"], self._lab.callers
        is_open = callers is None and not self._lab.options.exposed
        host = headers.get(b"host", b"").decode("latin-1")
        # A site can point its own name at 127.0.0.1, but it cannot change the Host header.
        if is_open and not _names_loopback(host):
            raise _RefusedError(403, "without tokens this server answers only as localhost")
        if path in _PUBLIC or path.startswith("/web/"):
            return None
        if is_open:
            origin = headers.get(b"origin")
            site = headers.get(b"sec-fetch-site", b"none")
            if site not in (b"none", b"same-origin") or (origin and _netloc(origin) != host):
                raise _RefusedError(403, _FOREIGN)
            return tokens.ANYONE
        scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        caller = (
            (callers or {}).get(tokens.hashed(token.strip()))
            if scheme.lower() == "bearer"
            else None
        )
        if caller is None:
            raise _RefusedError(401, "this server needs a valid token: set LATLAB_TOKEN, or send "
                                "'Authorization: Bearer TOKEN'")  # fmt: skip
        if path.startswith("/agent/") and not caller.is_agent:
            raise _RefusedError(403, "a client's token cannot take work or post measurements")
        if not path.startswith("/agent/") and not caller.is_client:
            raise _RefusedError(403, "an agent's token can only take work and report it")
        return caller


@lru_cache(maxsize=64)
def _names_loopback(host: str) -> bool:
    return is_loopback(re.sub(r":\d+$", "", host.lower()).strip("[]"))


def _netloc(origin: bytes) -> str:
    return origin.decode("latin-1").partition("://")[2]


def _streamed(headers: dict[bytes, bytes], receive: Receive) -> Receive:
    problem = f"a model may be at most {MAX_MODEL_BYTES // 2**20} MB"
    left = MAX_MODEL_BYTES + _FORM_BYTES
    if int(headers.get(b"content-length", 0)) > left:
        raise _RefusedError(413, problem)

    async def counted() -> Message:
        nonlocal left
        message = await receive()
        if (left := left - len(message.get("body", b""))) < 0:
            raise HTTPException(413, problem)
        return message

    return counted


async def _buffered(headers: dict[bytes, bytes], receive: Receive) -> Receive:
    too_large = _RefusedError(413, f"a body may be at most {MAX_BODY_BYTES // 2**20} MB")
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, more = bytearray(), True
    while more:
        message = await receive()
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if body.count(b"[") + body.count(b"{") > MAX_CONTAINERS or body.count(b",") > MAX_VALUES:
        raise _RefusedError(
            413, f"a body may hold {MAX_VALUES:,} values in {MAX_CONTAINERS:,} lists and objects"
        )
    pending: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay
