"""A cache that limits the total size of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SizedCache(Generic[T]):
    """Keeps the values that were used last. The latest one stays, however large it is."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._changing, self._loading = threading.Lock(), threading.RLock()

    def peek(self, key: str) -> T | None:
        """Returns a value if it is there. This never waits for one that is being loaded."""
        with self._changing:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def get(self, key: str, load: Callable[[], tuple[T, int]]) -> T:
        """Returns a value. If it is missing, `load` gives it together with its size.

        One thread loads at a time, so those that want the same value do the work only once.
        """
        value = self.peek(key)
        if value is not None:
            return value
        with self._loading:
            value = self.peek(key)
            if value is None:
                value, size = load()
                self._add(key, value, size)
        return value

    def _add(self, key: str, value: T, size: int) -> None:
        """Stores a value, after dropping the least recently used ones to make room for it."""
        with self._changing:
            total = size + sum(each for _, each in self._entries.values())
            while self._entries and total > self._max_size:
                _, (_, dropped_size) = self._entries.popitem(last=False)
                total -= dropped_size
            self._entries[key] = value, size
