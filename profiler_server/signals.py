"""Wakes long polls when this server changes something. Others' changes show within a second."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

T = TypeVar("T")

_RETRY_S = 1.0


class Signals:
    """Lets requests wait for changes. A key is the id of the job or the target that has changed."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self.closing = asyncio.Event()

    def notify(self, *keys: str) -> None:
        """Wakes the polls that wait on any of these keys. Any thread may call this."""
        if self._loop:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._wake, keys)

    def close(self) -> None:
        """Ends every long poll, so that the server can stop. Only the event loop may call this."""
        self.closing.set()
        self.notify(*list(self._waiting))

    async def poll(
        self, key: str, attempt: Callable[[], T], is_done: Callable[[T], bool], wait_s: float
    ) -> T:
        """Repeats a blocking attempt until it is done or time is up, and returns its last result.

        No thread is taken up between attempts.
        """
        self._loop, event = asyncio.get_running_loop(), asyncio.Event()
        deadline = time.monotonic() + wait_s
        self._waiting[key].add(event)
        try:
            while True:
                event.clear()
                result = await run_in_threadpool(attempt)
                left_s = deadline - time.monotonic()
                if is_done(result) or left_s <= 0 or self.closing.is_set():
                    return result
                with suppress(TimeoutError):
                    await asyncio.wait_for(event.wait(), min(left_s, _RETRY_S))
        finally:
            self._waiting[key].discard(event)
            if not self._waiting[key]:
                del self._waiting[key]

    def _wake(self, keys: tuple[str, ...]) -> None:
        for key in keys:
            for event in self._waiting.get(key, ()):
                event.set()
