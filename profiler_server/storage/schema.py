"""The SQL tables. Times are Unix seconds on the server's clock. A change needs a migration."""

import sqlalchemy as sa

metadata = sa.MetaData()

# SQLite numbers rows by itself only if their key is a plain INTEGER.
_BigId = sa.BigInteger().with_variant(sa.Integer, "sqlite")

# Every target that an agent has offered. `devices.RegisteredTarget` explains the columns.
targets = sa.Table(
    "targets",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("device", sa.Text, nullable=False, index=True),
    sa.Column("settings", sa.JSON, nullable=False),
    sa.Column("registered_at", sa.Double, nullable=False),
    sa.Column("seen_at", sa.Double, nullable=False),
    sa.Column("waiting_for", sa.Text),
    sa.Column("holder", sa.Text),  # This is the id of the one agent that may take its work.
    sa.Column("held_until", sa.Double),
)

# Benchmarks and builds. The module `queue` makes every change to these and to their items.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("target_id", sa.ForeignKey("targets.id"), nullable=False),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("request_key", sa.Text, index=True),  # It is cleared when the job ends.
    sa.Column("created_at", sa.Double, nullable=False, index=True),
    sa.Column("turn", sa.Double),
    sa.Column("total_items", sa.Integer, nullable=False),
    sa.Column("open_items", sa.Integer, nullable=False),
    sa.Column("spent_s", sa.Double, nullable=False),
    sa.Column("budget_s", sa.Double),
    sa.Column("planner_token", sa.Text),
    sa.Column("planner_expires_at", sa.Double),
    sa.Column("error", sa.Text),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("result", sa.JSON),
    sa.Column("space_id", sa.Text),  # A built-in space has none.
    sa.Index("jobs_by_turn", "target_id", "turn"),
    sa.Index("jobs_by_status", "status", "target_id", "open_items"),
)

# The visits that jobs need.
items = sa.Table(
    "items",
    metadata,
    sa.Column("id", _BigId, primary_key=True),
    sa.Column("job_id", sa.ForeignKey("jobs.id"), nullable=False),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("label", sa.Text, nullable=False),  # This is an arch's text, or a block's key.
    sa.Column("subject", sa.JSON(none_as_null=True)),  # This is a `building.work.Subject`.
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("token", sa.Text, index=True),
    sa.Column("expires_at", sa.Double, index=True),
    # This counts the crowded visits that came before this one, and that it makes up for.
    sa.Column("repeats", sa.Integer, nullable=False, server_default="0"),
    sa.Index("items_by_job", "job_id", "state", "id"),
    sa.CheckConstraint("(state = 'leased') = (expires_at IS NOT NULL)", name="leases_expire"),
)

# What came of each item that was measured.
measurements = sa.Table(
    "measurements",
    metadata,
    sa.Column("item_id", _BigId, sa.ForeignKey("items.id"), primary_key=True, autoincrement=False),
    sa.Column("measured_at", sa.Double, nullable=False),
    sa.Column("cost_s", sa.Double, nullable=False),
    sa.Column("latency_ms", sa.Double),
    sa.Column("crowded", sa.Boolean, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("visit", sa.JSON(none_as_null=True)),  # This is the whole `Visit` message.
    sa.CheckConstraint("(latency_ms IS NULL) <> (error IS NULL)", name="number_or_error"),
    sa.CheckConstraint("latency_ms > 0", name="positive_latency"),
)

# The latest undisturbed benchmark result of each network, for repeats and for later builds.
latencies = sa.Table(
    "latencies",
    metadata,
    sa.Column("target_id", sa.ForeignKey("targets.id"), primary_key=True),
    sa.Column("network", sa.Text, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("arch", sa.Text, nullable=False),
    sa.Column("latency_ms", sa.Double, nullable=False),
    sa.Column("low_ms", sa.Double),
    sa.Column("high_ms", sa.Double),
    sa.Column("visits", sa.Integer, nullable=False),
    sa.Column("measured_at", sa.Double, nullable=False),
    sa.Column("conditions", sa.JSON, nullable=False, server_default="{}"),
    sa.Index("latencies_by_age", "target_id", "space", "measured_at"),
)

# Table files, each with a `stored_tables.TableView` as its summary.
tables = sa.Table(
    "latency_tables",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("stored_at", sa.Double, nullable=False),
    sa.Column("summary", sa.JSON, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)

# Every version of users' spaces. `spaces.SpaceVersion` explains the columns.
spaces = sa.Table(
    "space_versions",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("stored_at", sa.Double, nullable=False),
    sa.Column("key", sa.Text, nullable=False),
    sa.Column("resolutions", sa.JSON, nullable=False),
    sa.Column("is_large", sa.Boolean, nullable=False),
    sa.Column("described_at", sa.Double, nullable=False),
    sa.Column("spec", sa.JSON, nullable=False),  # SQLite reads past a long column slowly.
)

# Users' model files, whose content is in `model_pieces`.
models = sa.Table(
    "models",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("format", sa.Text, nullable=False),  # It is empty until all pieces are stored.
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("inputs", sa.JSON, nullable=False),  # These are pairs of a name and a shape.
    sa.Column("used_at", sa.Double, nullable=False),
)

model_pieces = sa.Table(
    "model_pieces",
    metadata,
    sa.Column("model_id", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("sha256", sa.Text, nullable=False, unique=True),
    sa.Column("device", sa.Text),  # Only an agent's token has one.
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
)
