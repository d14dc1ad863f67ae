"""Tells versions of a space apart, gives targets a holder, and drops disturbed results."""

import json
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

from latency_tables.base.typed_json import to_json
from latency_tables.errors import InputError
from latency_tables.protocol.released import upgrade_target
from latency_tables.spaces.space import Space
from latency_tables.tables.file import parse_table

revision, down_revision = "0004", "0003"

_LARGE_SPEC_CHARS = 100_000


def upgrade() -> None:
    op.add_column("targets", sa.Column("holder", sa.Text))
    op.add_column("targets", sa.Column("held_until", sa.Double))
    op.add_column("items", sa.Column("repeats", sa.Integer, nullable=False, server_default="0"))
    op.add_column(
        "latencies", sa.Column("conditions", sa.JSON, nullable=False, server_default="{}")
    )
    _add_space_versions()
    _rebuild_summaries()
    _review_cached_results()


def _add_space_versions() -> None:
    """Copies the spaces to a new table, in which the long description is the last column."""
    db = op.get_bind()
    new = op.create_table(
        "space_versions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("stored_at", sa.Double, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("resolutions", sa.JSON, nullable=False),
        sa.Column("is_large", sa.Boolean, nullable=False),
        sa.Column("described_at", sa.Double, nullable=False),
        sa.Column("spec", sa.JSON, nullable=False),
    )
    old = sa.table(
        "spaces",
        sa.column("id"),
        sa.column("name"),
        sa.column("stored_at"),
        sa.column("spec", sa.JSON),
    )
    for space_id in db.scalars(sa.select(old.c.id)).all():
        row = db.execute(sa.select(old).where(old.c.id == space_id)).one()
        key = ""  # A description that no longer reads must not keep the database from opening.
        with suppress(InputError):
            key = Space(row.spec).key
        version = {
            "key": key,
            "resolutions": row.spec["resolutions"],
            "is_large": len(json.dumps(row.spec)) > _LARGE_SPEC_CHARS,
            "described_at": row.stored_at,
        }
        db.execute(sa.insert(new), row._asdict() | version)
    op.drop_table("spaces")


def _rebuild_summaries() -> None:
    """Makes each table's summary again from its file, which gives it a `space_key`."""
    db = op.get_bind()
    tables = sa.table(
        "latency_tables",
        sa.column("id"),
        sa.column("summary", sa.JSON),
        sa.column("content", sa.LargeBinary),
    )
    for table_id in db.scalars(sa.select(tables.c.id)).all():
        row = db.execute(sa.select(tables).where(tables.c.id == table_id)).one()
        try:
            rebuilt = to_json(parse_table(row.content).summary())
        except InputError:
            # A damaged table stays listed. Its key is that of no space, so it answers for none.
            target = row.summary["target"] and upgrade_target(row.summary["target"])
            rebuilt = {"target": target, "space_key": "damaged"}
        # An import can be filed under a device that its file does not name.
        summary = row.summary | rebuilt | {"device": row.summary["device"]}
        db.execute(sa.update(tables).where(tables.c.id == table_id).values(summary=summary))


def _review_cached_results() -> None:
    """Drops cached results that rest on crowded visits, and gives the others their conditions.

    A result's time is that of its last visit, which leads to the job that measured it. Crowded
    visits used to count wherever fewer than two were quiet.
    """
    db = op.get_bind()
    names = ("target_id", "network", "arch", "measured_at")
    latencies = sa.table("latencies", *map(sa.column, names), sa.column("conditions", sa.JSON))
    items = sa.table("items", *map(sa.column, ("id", "job_id", "role", "label")))
    measurements = sa.table(
        "measurements",
        *map(sa.column, ("item_id", "measured_at")),
        sa.column("crowded", sa.Boolean),
        sa.column("visit", sa.JSON),
    )
    visits = items.join(measurements, items.c.id == measurements.c.item_id)
    crowded_count = sa.func.sum(sa.case((measurements.c.crowded, 1), else_=0))
    disturbed_nets = (
        sa.select(items.c.job_id, items.c.label)
        .select_from(visits)
        .where(items.c.role == "bench")
        .group_by(items.c.job_id, items.c.label)
        .having(crowded_count > 0, sa.func.count() - crowded_count < 2)
    )
    disturbed = {tuple(row) for row in db.execute(disturbed_nets)}

    is_last_visit = sa.and_(
        latencies.c.arch == items.c.label, latencies.c.measured_at == measurements.c.measured_at
    )
    results = (
        sa.select(*latencies.c["target_id", "network"], *items.c["id", "job_id", "label"])
        .select_from(visits.join(latencies, is_last_visit))
        .where(items.c.role == "bench")
    )
    for row in db.execute(results).all():
        is_it = latencies.c.target_id == row.target_id, latencies.c.network == row.network
        if (row.job_id, row.label) in disturbed:
            db.execute(sa.delete(latencies).where(*is_it))
            continue
        visit = db.scalar(sa.select(measurements.c.visit).where(measurements.c.item_id == row.id))
        conditions = (visit or {}).get("conditions", {})
        db.execute(sa.update(latencies).where(*is_it).values(conditions=conditions))
