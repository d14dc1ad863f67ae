"""Decides which of the stored tables answers a query.

A table has to be of the device and the target that the query means, and of the version of the space
that the query's name means. Among those, `_preference` decides. The target's kernel table comes
last, since it can price any space.
"""

from collections.abc import Iterable
from typing import NamedTuple

from latency_tables.errors import ConflictError, NotFoundError, excerpt, listing
from profiler_server import devices
from profiler_server.devices import TargetFilter
from profiler_server.spaces import SpaceVersion
from profiler_server.stored_tables import StoredTable

_CHOICES_LISTED = 20


class TableQuery(NamedTuple):
    """What a request says about the table that it wants. Any part may be left open."""

    device: str | None = None
    target: TargetFilter | None = None
    table: str | None = None
    """The id of one table, which then answers whatever has become of its space or its target."""
    space: str | None = None
    """The name of a space."""
    kernels_only: bool = False


class TableIndex:
    """The tables that were stored at one moment. It chooses among them without the database."""

    def __init__(self, stored: dict[str, StoredTable], current_targets: dict[str, str]) -> None:
        """`current_targets` has the id of the target that each device runs now, or ran last."""
        self.by_id = stored
        self.newest_first = sorted(stored.values(), key=lambda each: each.age_order, reverse=True)
        self._current_targets = current_targets
        named_in_tables = {each.view.device for each in stored.values() if each.view.device}
        self._devices = {*current_targets, *named_in_tables}

    def find(self, table_id: str) -> StoredTable:
        """Returns the table with an id, or raises a NotFoundError."""
        if table_id not in self.by_id:
            latest = listing(each.view.id for each in self.newest_first[:_CHOICES_LISTED])
            raise NotFoundError(f"unknown table {excerpt(table_id)}; the latest are {latest}")
        return self.by_id[table_id]

    def latest_kernel_table(self, target_id: str) -> StoredTable | None:
        """Returns the newest kernel table of a target, if it has one."""
        own = (each for each in self.newest_first if each.view.target_id == target_id)
        return next((each for each in own if each.is_kernel_table), None)

    def matching(self, query: TableQuery) -> list[StoredTable]:
        """Returns the tables that fit a query, of any version of its space, or raises."""
        devices.require_device(query.device, self._devices)
        pool = [self.find(query.table)] if query.table else self.newest_first
        named = [each for each in pool if _has_names(each, query)]
        fitting = [each for each in named if not query.target or _has_target(each, query.target)]
        if query.table and not fitting:
            raise NotFoundError(f"table {query.table} is not that: it is of {_choices(pool)}")
        if not query.table:
            current = [each for each in fitting if self._is_current(each)]
            if fitting and not current and not query.target:
                raise NotFoundError(
                    "no table is for the target that the device's agent now runs. Build one, or "
                    f"name one of these targets: {_choices(fitting)}"
                )
            fitting = current or fitting
        if not fitting:
            raise NotFoundError(
                f"no table fits; POST /tables builds one. There are: {_choices(pool)}"
            )
        return fitting

    def _is_current(self, table: StoredTable) -> bool:
        """A table with no target, or of a device with no agent, has nothing to disagree with."""
        current = self._current_targets.get(table.view.device or "")
        return current is None or table.view.target_id in (None, current)


def only_space(matching: list[StoredTable]) -> str | None:
    """Returns the one space that some tables are of, or None if they are all kernel tables."""
    of_spaces = [each for each in matching if not each.is_kernel_table]
    if len({each.view.space for each in of_spaces}) > 1:
        raise _ambiguous(of_spaces)
    return of_spaces[0].view.space if of_spaces else None


def ranked(matching: list[StoredTable], version: SpaceVersion | None) -> list[StoredTable]:
    """Returns those of the matching tables that may answer for a version of a space, best first."""
    kernel_tables = [each for each in matching if each.is_kernel_table]
    block_tables = [each for each in matching if version and each.view.space_key == version.key]
    leading = block_tables or kernel_tables
    if not leading:
        newest = matching[0].view
        raise NotFoundError(
            f"the space {newest.space} has changed since its table {newest.id} was built. "
            "Build a new table, or name the old one by its id"
        )
    device_names = {each.view.device for each in leading}
    target_ids = {each.view.target_id for each in leading if each.view.target_id}
    if len(device_names) > 1 or len(target_ids) > 1:
        raise _ambiguous(leading)

    # A kernel table may stand in only where it is beyond doubt of the same target.
    kernel_tables = [each for each in kernel_tables if each.view.device in device_names]
    target_ids = target_ids or {each.view.target_id or "" for each in kernel_tables}
    stand_ins = [each for each in kernel_tables if {each.view.target_id} == target_ids]
    best_kernel_table = sorted(stand_ins, key=_preference, reverse=True)[:1]
    return sorted(block_tables, key=_preference, reverse=True) + best_kernel_table


def covers(table: StoredTable, resolutions: Iterable[int]) -> bool:
    """Says whether a table has all these resolutions. A kernel table has any."""
    return table.is_kernel_table or set(resolutions) <= set(table.view.resolutions)


def _preference(table: StoredTable) -> tuple[object, ...]:
    """Returns a key that sorts the best table last: measured, validated, not poor, and newest."""
    view = table.view
    is_measured = view.source.kind == "build"
    is_sound = view.error is not None and view.error.verdict != "poor"
    return is_measured, view.error is not None, is_sound, table.age_order


def _has_names(table: StoredTable, query: TableQuery) -> bool:
    if query.device not in (None, table.view.device):
        return False
    if table.is_kernel_table:
        return True
    return not query.kernels_only and query.space in (None, table.view.space)


def _has_target(table: StoredTable, wanted: TargetFilter) -> bool:
    return table.view.target is not None and wanted.matches(table.view.target)


def _ambiguous(tables: list[StoredTable]) -> ConflictError:
    return ConflictError(
        f"several tables fit; name the device, space or target: {_choices(tables)}"
    )


def _choices(tables: list[StoredTable]) -> str:
    """Lists the distinct spaces, devices and targets of some tables, for a message."""
    lines = dict.fromkeys(
        f"{view.space} on {view.device or 'no named device'}, {devices.describe(view.target)}"
        for view in (each.view for each in tables)
    )
    return "; ".join(list(lines)[:_CHOICES_LISTED]) or "none"
