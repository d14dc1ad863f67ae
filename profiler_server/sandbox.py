"""Runs heavy or risky work in helper processes, under limits of memory and time.

A thread would hold the server's interpreter lock and add to its memory, and a parser that crashes
on a user's file would take the server with it. A helper stays for later calls, along with what it
has cached, until it grows large or has been idle for a while.

Calls and results are pickled through a pipe between our own two processes. No user's bytes are.
This does not use `multiprocessing`, which would import a user's main script again in the helper.
"""

import errno
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import psutil

from latency_tables.base.memory import memory_limit
from latency_tables.errors import BusyError, InputError, LatlabError
from latency_tables.protocol.logs import escaping_logger

T = TypeVar("T")

log = escaping_logger("latlab.server")

_HELPERS = 3
_HELPER_NICENESS = 5  # A helper yields the CPU to measurements, and to the server itself.
_MAX_QUEUE_S = 120.0
_MAX_IDLE_S = 300.0
_MAX_KEPT_BYTES = 500 * 2**20
_MAX_ERROR_CHARS = 20_000


class CallLimits(NamedTuple):
    """What one call may use. Only Linux enforces the limit on memory."""

    seconds: float = 300.0
    memory_bytes: int = 2**30


class _Reply(NamedTuple):
    """What a helper sends back for one call: its result, or its error."""

    result: Any = None
    error: Exception | None = None
    trace: str | None = None
    """The traceback of an error that was not raised on purpose."""
    is_spent: bool = False
    """Whether the helper ran out of memory, after which its caches cannot be trusted."""


class Sandbox:
    """A few helper processes, which are started as they are needed."""

    def __init__(self) -> None:
        self._callers = ThreadPoolExecutor(_HELPERS, "sandbox")
        self._lock = threading.Lock()
        self._idle: list[_Helper] = []
        self._busy: set[_Helper] = set()

    def submit(
        self, call: Callable[[], T], limits: CallLimits, topic: str | None = None
    ) -> Future[T]:
        """Has a helper make a call that can be pickled, such as a `partial` of a function.

        A call with a `topic` goes to the helper that last had that topic, if it is free.
        """
        return self._callers.submit(self._run, call, limits, topic, time.monotonic())

    def end_idle_helpers(self) -> None:
        """Ends the helpers that have had nothing to do for a while."""
        with self._lock:
            for helper in list(self._idle):
                if time.monotonic() - helper.used_at_s > _MAX_IDLE_S:
                    self._idle.remove(helper)
                    helper.end()

    def close(self) -> None:
        """Ends every helper. A call that is under way fails."""
        self._callers.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            for helper in self._busy:
                helper.kill()
            while self._idle:
                self._idle.pop().end()

    def _run(
        self, call: Callable[[], T], limits: CallLimits, topic: str | None, asked_s: float
    ) -> T:
        """Makes one call in a helper, and returns its result or raises its error."""
        if time.monotonic() - asked_s > _MAX_QUEUE_S:
            raise BusyError("the server is busy with other large requests; try again")
        helper = self._take_helper(topic)
        reply = None
        try:
            reply = helper.call(call, limits)
        finally:
            self._give_back(helper, is_usable=reply is not None and not reply.is_spent)
        if reply.trace:
            log.warning("a request failed in the sandbox:\n%s", reply.trace)
        if reply.error:
            raise reply.error
        result: T = reply.result
        return result

    def _take_helper(self, topic: str | None) -> "_Helper":
        """Returns an idle helper, preferably one that knows this topic, or starts a new one."""
        with self._lock:
            self._idle = [helper for helper in self._idle if helper.is_alive()]
            familiar = [helper for helper in self._idle if topic in helper.topics]
            if self._idle:
                helper = (familiar or self._idle)[-1]
                self._idle.remove(helper)
            else:
                helper = _Helper()
            if topic:
                helper.topics.add(topic)
            self._busy.add(helper)
        return helper

    def _give_back(self, helper: "_Helper", is_usable: bool) -> None:
        """Keeps a helper for later calls, or ends it if it has failed or grown large."""
        with self._lock:
            self._busy.remove(helper)
            if is_usable and helper.is_small():
                self._idle.append(helper)
            else:
                helper.end()


class _Helper:
    """One helper process. It ends by itself when the server does, since its input then closes."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as sandbox; sandbox.serve_calls()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the server, which then ends its helpers.
        )
        self.topics: set[str] = set()
        self.used_at_s = time.monotonic()

    def call(self, call: Callable[[], Any], limits: CallLimits) -> _Reply:
        """Returns the reply to a call, or raises an InputError if the process does not survive."""
        assert self._process.stdin and self._process.stdout
        began_s = time.monotonic()
        deadline = threading.Timer(limits.seconds, self.kill)
        deadline.daemon = True
        deadline.start()
        try:
            pickler = pickle.Pickler(self._process.stdin)
            pickler.fast = True  # A call has no cycles, and a record of its objects would be large.
            pickler.dump((call, limits.memory_bytes))
            self._process.stdin.flush()
            reply: _Reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            if time.monotonic() - began_s >= limits.seconds:
                raise InputError(f"it took over the limit of {limits.seconds:g} s") from None
            raise InputError("it crashed its reader, or took more memory than is allowed") from None
        finally:
            deadline.cancel()
        self.used_at_s = time.monotonic()
        return reply

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_small(self) -> bool:
        """Says whether the process holds little enough memory to be worth keeping."""
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss < _MAX_KEPT_BYTES
        return False

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        """Kills the process, closes its pipes and waits for it."""
        with suppress(OSError), self._process:
            self._process.kill()


def serve_calls() -> None:
    """Answers one call after another. This is all that a helper process does."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Parsers print as they like, and that must not end up among the replies.
    if hasattr(os, "nice"):
        os.nice(_HELPER_NICENESS)
    with suppress(EOFError):
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


def _answer(call: Callable[[], Any], memory_bytes: int) -> _Reply:
    """Makes one call inside a helper, and turns any failure into a reply."""
    too_large = InputError(f"it took over the limit of {memory_bytes >> 20} MB of memory")
    try:
        with memory_limit(memory_bytes):
            return _Reply(call())
    except LatlabError as error:
        return _Reply(error=type(error)(str(error)[:_MAX_ERROR_CHARS]))
    except MemoryError:
        return _Reply(error=too_large, is_spent=True)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            return _Reply(error=too_large, is_spent=True)
        return _Reply(error=error)
    except Exception as error:  # Input can be wrong in more ways than its reader checks.
        damaged = InputError(f"it is damaged: {error!r}"[:_MAX_ERROR_CHARS])
        return _Reply(error=damaged, trace=traceback.format_exc())
