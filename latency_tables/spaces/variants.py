"""A space changed by rules, which are part of its name: `cnas-resnet+polynomial`."""

import re
from typing import Any

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import swaps
from latency_tables.network.blocks import make_block
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space

MAX_NAME_CHARS = 256
PRESETS = {
    "polynomial": (
        "relu=poly(0.01,0.5,0)", "maxpool=meanpool",
        "no-relu", "no-relu6", "no-hswish", "no-hsigmoid", "no-maxpool",
        "no-sigmoid", "no-silu", "no-gelu", "no-tanh", "no-softmax",
    ),
}  # fmt: skip


def changed(space: Space, rules: list[str]) -> Space:
    """A rule is a preset, `OLD=NEW`, `no-OP` or `classes=N`. A later one overrides an earlier."""
    if not rules:
        return space
    if len(name := "+".join([space.name, *rules])) > MAX_NAME_CHARS:
        raise InputError(f"a space's name, with its rules, has at most {MAX_NAME_CHARS} characters")
    if "exports" in space.spec:
        raise InputError(f"rules cannot reach into the torch modules of {space.name}")
    forbidden, replaced, classes = set(), {}, None
    for rule in (each for given in rules for each in PRESETS.get(given, [given])):
        old, _, new = rule.partition("=")
        if found := re.fullmatch(r"classes=([1-9]\d{0,4})", rule):
            classes = int(found[1])
        elif old == "classes":
            raise InputError(f"{excerpt(rule)}: the classes are a number from 1 to 99,999")
        elif new:
            replaced[old] = new
        elif old.startswith("no-") and old[3:] in swaps.NAMES:
            forbidden.add(old[3:])
        else:
            raise InputError(
                f"unknown rule {excerpt(rule)}; there are {listing(PRESETS)}, classes=N, OLD=NEW, "
                f"and no-OP for {listing(swaps.NAMES)}"
            )
    swap = "+".join(f"{old}={new}" for old, new in sorted(replaced.items()))
    swaps.read_swaps(swap)

    def change(layer: dict[str, Any]) -> dict[str, Any]:
        resized = {"classes": classes} if classes and "classes" in layer else {}
        return layer | resized | ({"swap": swap} if swap else {})

    result = Space(space.spec | {"name": name, "layers": list(map(change, space.spec["layers"]))})
    blocks = map(make_block, lay_out(result.at(result.resolutions[-1:])).recipes)
    if left := sorted(forbidden & {swaps.name_of(n.op) for block in blocks for n in block.nodes}):
        raise InputError(
            f"{space.name} uses {listing(left)}, which the rules forbid and do not replace; "
            f"add a rule such as {left[0]}=NEW"
        )
    return result
