"""Turns a space's description into variables and slots.

A variable is one entry of one list of choices, such as `ks[3]`. A slot is one position in the
chain of blocks. An arch gives each variable a code: the index of the chosen option.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError, listing
from latency_tables.network.blocks import BLOCK_TYPES, DEFINITION, Recipe
from latency_tables.network.ops import Shape

UNUSED = 255  # the code of a variable that has no effect, or whose value is not an option
MAX_VARIABLES, MAX_OPTIONS, MAX_SLOTS, MAX_RESOLUTIONS = 512, 64, 512, 64


class Variable(NamedTuple):
    field: str
    position: int
    options: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.field}[{self.position}]"


class Lookup(NamedTuple):
    """A value that depends on one variable: `values[code]`."""

    variable: int
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Slot:
    name: str
    fixed: dict[str, Any]
    chosen: dict[str, Lookup]  # the parameter `variant` sets several parameters at once
    gate: Lookup | None  # whether the slot holds a block at all
    definitions: dict[str, str]  # of the space's own blocks, by name or by `export_key`
    exported: bool  # whether it has torch modules, and they have been

    @property
    def lookups(self) -> list[Lookup]:
        return [*self.chosen.values(), *([self.gate] if self.gate else [])]

    def recipe(self, codes: Sequence[int] | dict[int, int], shape: Shape) -> Recipe | None:
        if self.gate and not self.gate.values[codes[self.gate.variable]]:
            return None
        params = self.fixed | {name: v[codes[at]] for name, (at, v) in self.chosen.items()}
        params |= params.pop("variant", {})
        return self.recipe_of(params.pop("block"), params, shape)

    def recipe_of(self, block: str, params: dict[str, Any], shape: Shape) -> Recipe:
        """Returns the recipe of a block. A block of the user's own gets its definition added."""
        params = dict(params)
        if self.definitions:
            found = self.definitions.get(block) or self.definitions.get(
                export_key(block, params, shape)
            )
            params |= {DEFINITION: found} if found else {}
            if not found and block not in BLOCK_TYPES and self.exported:
                raise InputError(
                    f"{block} was not exported for shape {shape}; add this resolution to those "
                    "in the space's file"
                )
        return Recipe.of(block, params, shape)


def export_key(block: str, params: dict[str, Any], shape: Shape) -> str:
    """A torch module is exported once for each set of parameters and each input."""
    return digest([block, {k: v for k, v in params.items() if k != "swap"}, shape])


def check_size(spec: dict[str, Any]) -> None:
    """A table from anywhere embeds its space, so this comes before any work on it."""
    choices = spec["choices"].values()
    sizes = {
        "choices": (sum(abs(choice["count"]) for choice in choices), MAX_VARIABLES),
        "options in one choice": (max(len(choice["options"]) for choice in choices), MAX_OPTIONS),
        "layers": (sum(abs(layer.get("repeat", 1)) for layer in spec["layers"]), MAX_SLOTS),
        "resolutions": (len(spec["resolutions"]), MAX_RESOLUTIONS),
    }
    for name, (size, limit) in sizes.items():
        if not 1 <= size <= limit:
            raise InputError(f"a space has 1 to {limit} {name}, not {size}")
    if not all(choice["options"] for choice in choices):
        raise InputError("a choice has no options")


def read_variables(spec: dict[str, Any]) -> list[Variable]:
    return [
        Variable(field, position, tuple(choice["options"]))
        for field, choice in spec["choices"].items()
        for position in range(choice["count"])
    ]


def read_slots(spec: dict[str, Any], variables: list[Variable]) -> list[Slot]:
    """Unrolls the layers. A reference with no `index` takes its list's next entry each time."""
    index = {(v.field, v.position): at for at, v in enumerate(variables)}
    taken: Counter[str] = Counter()

    def lookup(reference: dict[str, Any]) -> Lookup:
        field = reference["choice"]
        position = reference.get("index", taken[field])
        taken[field] = position + 1
        if (field, position) not in index:
            if field in spec["choices"]:
                raise InputError(f"layer {name} takes {field}[{position}], past that list's count")
            raise InputError(
                f"layer {name}: {field} is no choice; there are {listing(spec['choices'])}"
            )
        options = variables[at := index[field, position]].options
        if len(values := reference.get("values", options)) != len(options):
            raise InputError(
                f"{field} has {len(options)} options, and {len(values)} values are given"
            )
        return Lookup(at, tuple(values))

    own = spec.get("blocks", {}) | spec.get("exports", {})
    definitions = {name: json.dumps(steps) for name, steps in own.items()}
    slots = []
    for layer in spec["layers"]:
        params = dict(layer)
        name, repeat = params.pop("name"), params.pop("repeat", 1)
        depth = lookup(params.pop("depth")) if "depth" in params else None
        for position in range(repeat):
            fixed = {k: v for k, v in params.items() if not isinstance(v, dict)}
            if position:
                fixed.pop("stride", None)
            chosen = {k: lookup(v) for k, v in params.items() if isinstance(v, dict)}
            gate = None
            if depth and position >= min(depth.values):
                gate = Lookup(depth.variable, tuple(position < d for d in depth.values))
            label = f"{name}.{position + 1}" if repeat > 1 else name
            slots.append(Slot(label, fixed, chosen, gate, definitions, "exports" in spec))
    return slots
