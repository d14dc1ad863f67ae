"""Runs the application: in the foreground for a lab, or in a thread for one command."""

import ctypes
import gc
import platform
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from latency_tables.errors import InputError, ServerError
from latency_tables.protocol.connection import is_loopback
from latency_tables.protocol.logs import escaping_logger
from profiler_server.app import create_app
from profiler_server.lab import Lab, Options
from profiler_server.storage.database import Database

log = escaping_logger("latlab.server")


_SWITCH_INTERVAL_S = 0.001
_STOP_PATIENCE_S = 20.0
_M_MMAP_THRESHOLD = -3  # This is the number of one of glibc's settings for malloc.
_OWN_MAPPING_BYTES = 2**20


class _Server(uvicorn.Server):
    """A uvicorn server that ends its long polls when it stops, rather than waiting for them."""

    def __init__(self, lab: Lab) -> None:
        config = uvicorn.Config(
            create_app(lab),
            log_config=None,
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._lab = lab

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Ends the long polls first, since uvicorn waits for every open request."""
        self._lab.signals.close()
        await super().shutdown(sockets)
        self._lab.database.engine.dispose()


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns a listening socket and its URL. Port 0 picks a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ServerError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown_host = f"[{host}]" if family == socket.AF_INET6 else host
    return listener, f"http://{shown_host}:{listener.getsockname()[1]}"


def serve(
    location: str, host: str, port: int, lease_s: float, announce: Callable[[str], None]
) -> None:
    """Serves a lab until it is interrupted. `announce` is given the URL once it is listening."""
    exposed = not is_loopback(host)
    lab = Lab(Database(location), Options(exposed, lease_s=lease_s, shared=True))
    if exposed and not lab.callers:
        raise InputError(
            f"--host {host} is open to the network, so it needs tokens: "
            "make one with `latlab token create NAME`, on the same --db"
        )
    listener, url = _listen(host, port)
    log.info("serving %s, %s", url, "without tokens" if lab.callers is None else "with tokens")
    server = _Server(lab)
    _tune_process()
    announce(url)
    server.run([listener])


def _tune_process() -> None:
    """Sets up a process that does nothing but serve, so that it stays quick and small."""
    # With these, a busy thread or a garbage collection delays a lookup only briefly.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()
    # By default, glibc keeps freed blocks of up to 32 MB, in a separate pool for each thread.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)


@contextmanager
def running(location: str, options: Options) -> Iterator[str]:
    """Runs a server in a thread, on a free loopback port, and gives its URL."""
    server = _Server(Lab(Database(location), options))
    listener, url = _listen("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(_STOP_PATIENCE_S)
