"""Alembic runs this inside the transaction that `Database` has opened."""

from alembic import context

from profiler_server.storage.schema import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata)
context.run_migrations()
