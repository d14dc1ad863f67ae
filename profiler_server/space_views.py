"""Shows spaces to clients."""

import pydantic_core

from latency_tables.spaces.builtin_spaces import describe_spaces
from profiler_server.spaces import SpaceVersion
from profiler_server.stores import Stores


def listing_json(stores: Stores, own: list[SpaceVersion]) -> bytes:
    """Returns the JSON that lists the built-in spaces, and then these versions of users' own."""
    return pydantic_core.to_json(describe_spaces(map(stores.spaces.load, own)))


def description_json(stores: Stores, version: SpaceVersion) -> bytes:
    """Returns the whole description of a space as JSON."""
    return pydantic_core.to_json(stores.spaces.load(version).spec)
