"""Upgrades table files of version 1, which the first release wrote."""

from typing import Any

from latency_tables.base.typed_json import to_json
from latency_tables.kernels.rules import Branch, Placement, RuleBuilder
from latency_tables.protocol.released import upgrade_target
from latency_tables.spaces.released import upgrade_spec

# Version 1 referred to features and terms by their positions. These lists give the names that those
# positions had, so they must never change, whatever becomes of today's features.
_LINEAR_TERMS = (
    "calls",
    "macs",
    "reads",
    "writes",
    "weights",
    "macs in 16s",
    "macs in 64s",
    "edge macs",
    "macs of one tap",
    "patches",
    "lines",
    "clamped",
    "curved",
    "summed",
)
_LIMITS = ("work", "batch", "kernel height", "kernel width", "stride", "dilation")
_FEATURES = (
    *_LINEAR_TERMS,
    *_LIMITS,
    "in channels",
    "out channels",
    "groups",
    "height",
    "width",
    "out height",
    "out width",
    "pixels",
    "out pixels",
    "all in channels",
    "all out channels",
    "in channels % 16",
    "out channels % 16",
    "out channels % 64",
    "out width % 6",
    "out width % 3",
    "out pixels % 6",
    "out pixels % 16",
    "twos in in channels",
    "twos in out channels",
    "twos in pixels",
    "twos in width",
    "edge share",
    "padding waste",
    "inputs",
    "smallest input",
    "fused nodes",
    "fused kind",
    "reads blocked",
    "input's age",
    "weights between uses",
    "traffic between uses",
    "macs between uses",
    "largest tensor",
    "footprint",
)
_LEVELLING_TERMS = (
    "calls",
    "traffic",
    "weights in a model of 0.2M",
    "weights in a model of 2M",
    "weights in a model of 8M",
    "weights in a model of 30M",
    "cached weights in a model of 0.2M",
    "cached weights in a model of 2M",
    "cached weights in a model of 8M",
    "cached weights in a model of 30M",
)
_MAX_RULE_DEPTH = 400  # The rules that were learned are under 100 deep.


def upgrade_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the version 2 document that gives the same prices, under the same id."""
    upgraded = document | {"version": 2}
    if document["target"] is not None:
        upgraded["target"] = upgrade_target(document["target"])
    if document["model"] == "sum":
        upgraded["space"] = upgrade_spec(document["space"])
    else:
        upgraded |= _upgrade_kernel_rows(document)
    if document["source"].get("kind") == "kernels":
        # A derived table repeated its kernel table's error, which was measured on other nets.
        upgraded["error"] = None
    return upgraded


def _upgrade_kernel_rows(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the body of a kernel table, with names in the place of positions."""
    level, exceptions = document["level"], document["exceptions"]
    return {
        "level": level | {"terms": _named(_LEVELLING_TERMS, level["terms"])},
        "rules": {kind: _upgrade_rule(rule) for kind, rule in document["rules"].items()},
        "exceptions": {key: to_json(Placement(*listed)) for key, listed in exceptions.items()},
        "rows": [_upgrade_family_cost(row) for row in document["rows"]],
    }


def _upgrade_rule(rule: list[Any]) -> Any:
    """Flattens a rule, which was nested lists.

    A branch was [condition, rule if true, rule if false], and a leaf was a placement's fields.
    """
    builder = RuleBuilder()

    def add(step: list[Any], depth: int) -> int:
        """Adds a nested rule to the flat tree, its branches first, and returns its index."""
        if depth > _MAX_RULE_DEPTH:
            raise ValueError("its fusion rules are malformed")
        if not isinstance(step[1], list):
            return builder.add(Placement(*step))
        condition, if_true, if_false = step
        return builder.add(Branch(condition, add(if_true, depth + 1), add(if_false, depth + 1)))

    return to_json(builder.rule(start=add(rule, 0)))


def _upgrade_family_cost(row: dict[str, Any]) -> dict[str, Any]:
    """Returns one kernel family's row of version 1 in today's form."""
    trees = row["trees"]
    return {
        "family": row["kernel"],
        "measured": row["measured"],
        "relative_sd": row["sd"],
        "limits": _named(_LIMITS, row["limits"]),
        "terms": _named(_LINEAR_TERMS, row["terms"]),
        # Its list "left" is dropped, since the order of the nodes already says where children are.
        "trees": {
            "features": list(_FEATURES) if trees["roots"] else [],
            "roots": trees["roots"],
            "splits": trees["feature"],
            "values": trees["value"],
        },
        "covered": row.get("covered", False),
    }


def _named(names: tuple[str, ...], numbers: list[float]) -> dict[str, float]:
    if len(numbers) != len(names):
        raise ValueError(f"it has a list of {len(numbers)} numbers where {len(names)} belong")
    return dict(zip(names, numbers, strict=True))
