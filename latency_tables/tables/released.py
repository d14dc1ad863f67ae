"""Upgrades table files of version 1, which the first release wrote."""

from typing import Any

from latency_tables.protocol.released import upgrade_target
from latency_tables.spaces.released import upgrade_spec


def upgrade_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the version 2 document that gives the same prices, under the same id."""
    upgraded = document | {"version": 2}
    if document["target"] is not None:
        upgraded["target"] = upgrade_target(document["target"])
    if document["model"] == "sum":
        upgraded["space"] = upgrade_spec(document["space"])
    if document["source"].get("kind") == "kernels":
        # A derived table repeated its kernel table's error, which was measured on other nets.
        upgraded["error"] = None
    return upgraded
