"""Describes a search's settings, so that a later command can tell if it is the same search."""

from collections.abc import Mapping

from latency_tables.base.identifiers import digest
from latency_tables.base.typed_json import to_json
from latency_tables.errors import listing
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table

SearchSettings = dict[str, str]
"""A text for each setting, by the words that a message uses for the setting."""


def space_settings(space: Space) -> SearchSettings:
    """Returns the settings that say which nets a search chooses among."""
    return {"the space": space.key, "the resolutions": listing(space.resolutions)}


def table_hash(table: Table) -> str:
    """Returns a hash of what a table's prices depend on. Its id would not show an edit."""
    bounds = to_json([table.heading.interval, table.heading.size_limits])
    return digest([table.id, table.row_ms.tolist(), bounds])


def settings_change(old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
    """Says which settings differ, or returns None if none does."""
    differing = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return f"it has other settings, for {listing(differing)}" if differing else None
