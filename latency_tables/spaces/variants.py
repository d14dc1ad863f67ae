"""Changes a space by rules, which become part of its name: `cnas-resnet+polynomial`."""

import re
from dataclasses import dataclass, field

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network import swaps
from latency_tables.network.blocks import make_block
from latency_tables.network.swaps import SWAP
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.slots import Layer
from latency_tables.spaces.space import Space

MAX_NAME_CHARS = 256
PRESETS = {
    "polynomial": (
        *("relu=poly(0.01,0.5,0)", "maxpool=meanpool"),
        *("no-relu", "no-relu6", "no-hswish", "no-hsigmoid", "no-maxpool"),
        *("no-sigmoid", "no-silu", "no-gelu", "no-tanh", "no-softmax"),
    ),
}


@dataclass
class _Changes:
    """What a list of rules comes to."""

    replaced: dict[str, str] = field(default_factory=dict)
    forbidden: set[str] = field(default_factory=set)
    classes: int | None = None

    def add(self, rule: str) -> None:
        """Takes in one rule that is not a preset."""
        old, _, new = rule.partition("=")
        if old == "classes":
            if not re.fullmatch(r"[1-9]\d{0,4}", new):
                raise InputError(f"{excerpt(rule)}: the classes are a number from 1 to 99,999")
            self.classes = int(new)
        elif new:
            self.replaced |= swaps.read_swaps(rule)
        elif old.startswith("no-") and old.removeprefix("no-") in swaps.NAMES:
            self.forbidden.add(old.removeprefix("no-"))
        else:
            raise InputError(
                f"unknown rule {excerpt(rule)}; there are {listing(PRESETS)}, classes=N, OLD=NEW, "
                f"and no-OP for {listing(swaps.NAMES)}"
            )

    def apply(self, layer: Layer) -> Layer:
        """Returns the changed layer. It keeps the swaps of earlier rules that none overrides."""
        layer = dict(layer)
        if self.classes and "classes" in layer:
            layer["classes"] = self.classes
        if self.replaced:
            earlier = swaps.read_swaps(str(layer.get(SWAP, "")))
            layer[SWAP] = swaps.write_swaps(earlier | self.replaced)
        return layer


def changed(space: Space, rules: list[str]) -> Space:
    """Returns the space with the rules applied. A later rule overrides an earlier one.

    A rule is a preset, `OLD=NEW`, `no-OP` or `classes=N`.
    """
    if not rules:
        return space
    name = "+".join([space.name, *rules])
    if len(name) > MAX_NAME_CHARS:
        raise InputError(f"a space's name, with its rules, has at most {MAX_NAME_CHARS} characters")
    if space.has_modules:
        raise InputError(f"rules cannot reach into the torch modules of {space.name}")
    changes = _Changes()
    for given in rules:
        for rule in PRESETS.get(given, [given]):
            changes.add(rule)
    layers = list(map(changes.apply, space.spec["layers"]))
    result = Space(space.spec | {"name": name, "layers": layers})
    left = sorted(changes.forbidden & _op_names(result))
    if left:
        raise InputError(
            f"{space.name} uses {listing(left)}, which the rules forbid and do not replace; "
            f"add a rule such as {left[0]}=NEW"
        )
    return result


def _op_names(space: Space) -> set[str]:
    """Returns the names of all the ops in the space. One resolution is enough to meet them."""
    layout = lay_out(space.at(space.resolutions[-1:]))
    return {
        swaps.name_of(node.op) for recipe in layout.recipes for node in make_block(recipe).nodes
    }
