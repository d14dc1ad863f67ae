"""Reads the mean latencies out of other tools' YAML tables.

It follows the parser's events and never builds a document. So aliases and nesting cannot blow up,
every scalar stays the text that it was, and each error can name its line.
"""

from collections.abc import Iterator, Mapping
from math import inf, nan

import yaml

from latency_tables.errors import InputError, excerpt

Means = dict[str, float]
"""Milliseconds, by the key of a block."""

MAX_FILES = 1000
MAX_ROWS = 100_000
# A row with a count, a mean and a deviation takes nine events.
_MAX_EVENTS = 10 * MAX_ROWS


def read_means(texts: Mapping[str, str]) -> dict[str, Means]:
    """Returns the means in each text, under lower-case keys. Texts are given by file name."""
    if len(texts) > MAX_FILES:
        raise InputError(f"a table is imported from at most {MAX_FILES:,} files")
    reader = _Reader()
    return {name: reader.read(name, text) for name, text in texts.items()}


class _Reader:
    """Reads the files of one table, and holds them to the limits together."""

    def __init__(self) -> None:
        self._rows = self._events = 0
        self._file = ""

    def read(self, file: str, text: str) -> Means:
        self._file = file
        means: Means = {}
        events = self._parse(text)
        try:
            for event in events:
                if isinstance(event, yaml.MappingStartEvent):
                    self._read_rows(events, means)
                elif isinstance(event, yaml.NodeEvent):
                    raise self._unexpected(event)
        except (yaml.YAMLError, UnicodeError) as error:
            raise InputError(f"{file} is not valid YAML: {error}") from None
        return means

    def _parse(self, text: str) -> Iterator[yaml.Event]:
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            self._events += 1
            if self._events > _MAX_EVENTS or self._rows > MAX_ROWS:
                raise InputError(
                    f"{self._place(event)}: an imported table has at most {MAX_ROWS:,} rows, "
                    "of a few fields each"
                )
            yield event

    def _read_rows(self, events: Iterator[yaml.Event], means: Means) -> None:
        """Adds the rows of the mapping that has just been opened to `means`."""
        for key, key_event in self._keys(events):
            self._rows += 1
            opening = next(events)
            if not isinstance(opening, yaml.MappingStartEvent):
                raise self._unexpected(opening)
            for field, _ in self._keys(events):
                value = next(events)
                if not isinstance(value, yaml.ScalarEvent):
                    raise self._unexpected(value)
                if field == "mean":
                    self._add_mean(means, key, value)
            if key not in means:
                raise InputError(f"{self._place(key_event)}: {excerpt(key)} has no mean")

    def _keys(self, events: Iterator[yaml.Event]) -> Iterator[tuple[str, yaml.Event]]:
        """Yields each key of the open mapping with its event. The caller consumes each value."""
        for event in events:
            if isinstance(event, yaml.MappingEndEvent):
                return
            if not isinstance(event, yaml.ScalarEvent):
                raise self._unexpected(event)
            yield event.value.strip().lower(), event

    def _add_mean(self, means: Means, key: str, event: yaml.ScalarEvent) -> None:
        try:
            ms = float(event.value)
        except ValueError:
            ms = nan
        if not 0 < ms < inf:
            raise InputError(
                f"{self._place(event)}, {excerpt(key)}: "
                f"the mean {excerpt(event.value)} is not a positive number"
            )
        if means.setdefault(key, ms) != ms:
            raise InputError(
                f"{self._place(event)}: {excerpt(key)} appears twice, with different means"
            )

    def _unexpected(self, event: yaml.Event) -> InputError:
        return InputError(f"{self._place(event)}: expected `<block>: {{mean: <ms>}}`")

    def _place(self, event: yaml.Event) -> str:
        return f"{self._file}, line {event.start_mark.line + 1 if event.start_mark else 0}"
