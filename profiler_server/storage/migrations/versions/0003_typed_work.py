"""Tags each item's subject and each build's order, and upgrades stored targets and spaces."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from latency_tables.protocol.released import upgrade_target
from latency_tables.spaces.released import upgrade_spec

revision, down_revision = "0003", "0002"


def upgrade() -> None:
    op.alter_column("items", "recipe", new_column_name="subject")
    _rewrite("items", "subject", _tagged_subject)
    items = sa.table("items", sa.column("subject", sa.JSON))
    op.execute(items.update().where(items.c.subject.is_(None)).values(subject={"kind": "arch"}))
    _rewrite("jobs", "request", _tagged_request)
    _rewrite("targets", "settings", upgrade_target)
    _rewrite("spaces", "spec", upgrade_spec)
    _void_visits_to_changed_nets()


def _void_visits_to_changed_nets() -> None:
    """Sets aside the visits of unfinished kernel builds in fp32, so that they are made again.

    Such a visit names its random net by a seed, and a seed now gives a slightly different net.
    """
    jobs = sa.table("jobs", *map(sa.column, ("id", "space", "status", "target_id", "spent_s")))
    items = sa.table("items", *map(sa.column, ("job_id", "role", "label", "state")))
    targets = sa.table("targets", sa.column("id"), sa.column("settings", sa.JSON))
    db = op.get_bind()
    unfinished = (
        sa.select(jobs.c.id, targets.c.settings)
        .join_from(jobs, targets, jobs.c.target_id == targets.c.id)
        .where(jobs.c.space == "ops", jobs.c.status.in_(["queued", "running", "planning"]))
    )
    for job_id, target in db.execute(unfinished).all():
        # A random net's label is its seed, its role and a number, with hyphens between them.
        is_visited = items.c.job_id == job_id, items.c.state == "closed"
        void = items.update().where(*is_visited, items.c.label.like("%-%-%")).values(role="void")
        if target["precision"] == "fp32" and db.execute(void).rowcount:
            db.execute(jobs.update().where(jobs.c.id == job_id).values(spent_s=0))


def _rewrite(table_name: str, column_name: str, change: Any) -> None:
    """Replaces every value in a JSON column by what `change` makes of it, a page at a time."""
    table = sa.table(table_name, sa.column("id"), sa.column(column_name, sa.JSON))
    column, db = table.c[column_name], op.get_bind()
    first_page = sa.select(table).where(column.is_not(None)).order_by(table.c.id).limit(500)
    update = table.update().where(table.c.id == sa.bindparam("row_id"))
    rows = db.execute(first_page).all()
    while rows:
        db.execute(update, [{"row_id": key, column_name: change(value)} for key, value in rows])
        rows = db.execute(first_page.where(table.c.id > rows[-1].id)).all()


def _tagged_subject(recipe: Any) -> dict[str, Any]:
    if isinstance(recipe, list):
        block, params, shape = recipe
        return {"kind": "block", "block": block, "params": dict(params), "input": shape}
    if "model" in recipe:
        return {"kind": "model", "upload": recipe["model"]}
    if "network" in recipe:
        return {"kind": "network", "description": recipe["network"]}
    return {"kind": "random net"}


def _tagged_request(request: dict[str, Any]) -> dict[str, Any]:
    if "resolutions" in request:
        fields = ("role", "label", "ms", "at_s")
        borrowed = [dict(zip(fields, visit, strict=True)) for visit in request.get("borrowed", ())]
        return request | {"kind": "blocks", "borrowed": borrowed}
    if "cover" in request:
        cover = [{"upload": upload, "graph": graph} for upload, graph in request["cover"]]
        return request | {"kind": "kernels", "cover": cover}
    return request  # A benchmark's request has kept its form.
