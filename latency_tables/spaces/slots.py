"""Turns a space's description into variables and slots.

A field is a list of choices, such as `ks`. A variable is one entry of a field, such as `ks[3]`.
An arch gives each variable a code, which is the index of the chosen option. A slot is one position
in the chain of blocks, and a layer that repeats takes up several.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from latency_tables.errors import InputError, listing
from latency_tables.spaces.definitions import Spec

UNUSED = 255
"""The code of a variable that has no effect in an arch."""
REPEAT_CHOSEN_STRIDE = "repeat_chosen_stride"
"""The key of a layer in which every block takes a stride that is chosen, not just the first."""

MAX_VARIABLES = 512
MAX_OPTIONS = 64
MAX_SLOTS = 512
MAX_RESOLUTIONS = 64
MAX_PARAMETERS = 64

Layer = dict[str, Any]
"""One entry of a description's `layers`."""


class Variable(NamedTuple):
    """One choice that an arch makes: the entry at `position` in the list `field`."""

    field: str
    position: int
    options: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.field}[{self.position}]"


class Lookup(NamedTuple):
    """A value that depends on one variable: it is `values[code]`."""

    variable: int
    """The variable's index among all those of the space."""
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Slot:
    """One position in the chain, and how an arch's codes decide which block fills it."""

    name: str
    fixed: dict[str, Any]
    """The parameters that are the same in every arch. The block's type, `block`, is one."""
    chosen: dict[str, Lookup]
    """The other parameters. The one named `variant` sets several at once."""
    gate: Lookup | None
    """Whether the slot holds a block at all. It is None for a slot that always does."""

    @property
    def lookups(self) -> list[Lookup]:
        """Everything that depends on a variable: the chosen parameters, and then the gate."""
        return [*self.chosen.values(), *([self.gate] if self.gate else [])]

    def parameters(self, codes: Sequence[int] | Mapping[int, int]) -> dict[str, Any] | None:
        """Returns the parameters of the block that the codes choose, or None for no block."""
        if self.gate and not self.gate.values[codes[self.gate.variable]]:
            return None
        params = dict(self.fixed)
        for name, lookup in self.chosen.items():
            params[name] = lookup.values[codes[lookup.variable]]
        params.update(params.pop("variant", {}))
        return params


def check_size(spec: Spec) -> None:
    """Refuses a description that is over the limits.

    A table from anywhere embeds its space, so this comes before any other work on one.
    """
    choices, layers = spec["choices"].values(), spec["layers"]
    variants = [values for layer in layers for values in variants_of(layer)]
    sizes = {
        "choices": (sum(abs(choice.get("count") or 1) for choice in choices), MAX_VARIABLES),
        "options in one choice": (max(len(choice["options"]) for choice in choices), MAX_OPTIONS),
        "layers": (sum(abs(layer.get("repeat", 1)) for layer in layers), MAX_SLOTS),
        "resolutions": (len(spec["resolutions"]), MAX_RESOLUTIONS),
        "keys in one layer": (max(map(len, [*layers, *variants]), default=0), MAX_PARAMETERS),
    }
    for name, (size, limit) in sizes.items():
        if not 1 <= size <= limit:
            raise InputError(f"a space has 1 to {limit} {name}, not {size}")
    if not all(choice["options"] for choice in choices):
        raise InputError("a choice has no options")


def variants_of(layer: Layer) -> list[dict[str, Any]]:
    """Returns the sets of parameters among which the layer's `variant` chooses, if it has one."""
    return list(layer.get("variant", {}).get("values", []))


def read_variables(spec: Spec) -> list[Variable]:
    """Returns the variables in the order of their codes, which is field by field."""
    return [
        Variable(field, position, tuple(choice["options"]))
        for field, choice in spec["choices"].items()
        for position in range(choice["count"])
    ]


def read_slots(spec: Spec) -> list[Slot]:
    """Returns the slots of all the layers, in order."""
    unroller = _Unroller(spec)
    return [slot for layer in spec["layers"] for slot in unroller.slots_of(layer)]


def needed_counts(spec: Spec) -> Counter[str]:
    """Returns how many entries of each field the layers refer to. A `count` may be left out."""
    unroller = _Unroller(spec)
    for layer in spec["layers"]:
        unroller.slots_of(layer)
    return unroller.needed


class _Unroller:
    """Unrolls layers into slots, and hands out the entries of each field as they are asked for."""

    def __init__(self, spec: Spec) -> None:
        self._choices = spec["choices"]
        self._variables: dict[str, range] = {}
        start = 0
        for field, choice in self._choices.items():
            self._variables[field] = range(start, start + (choice.get("count") or MAX_VARIABLES))
            start = self._variables[field].stop
        self._next_position: Counter[str] = Counter()
        self.needed: Counter[str] = Counter()

    def slots_of(self, layer: Layer) -> list[Slot]:
        """Returns a slot for each repeat of a layer. A chosen depth turns the later ones off."""
        first = dict(layer)
        name, repeat = first.pop("name"), first.pop("repeat", 1)
        depth = self._lookup(first.pop("depth"), name) if "depth" in first else None
        keep_chosen_stride = first.pop(REPEAT_CHOSEN_STRIDE, False)
        later = _without_stride(first, keep_chosen_stride)
        slots = []
        for position in range(repeat):
            fixed, chosen = {}, {}
            for key, value in (later if position else first).items():
                if isinstance(value, dict):
                    chosen[key] = self._lookup(value, name)
                else:
                    fixed[key] = value
            gate = None
            if depth and position >= min(depth.values):
                gate = Lookup(depth.variable, tuple(position < blocks for blocks in depth.values))
            label = f"{name}.{position + 1}" if repeat > 1 else name
            slots.append(Slot(label, fixed, chosen, gate))
        return slots

    def _lookup(self, reference: dict[str, Any], layer: str) -> Lookup:
        """Resolves `{choice: FIELD}`. With no `index`, it takes the field's next entry."""
        field = reference["choice"]
        if field not in self._choices:
            raise InputError(
                f"layer {layer}: {field} is no choice; there are {listing(self._choices)}"
            )
        position = reference.get("index", self._next_position[field])
        if not 0 <= position < len(self._variables[field]):
            raise InputError(f"layer {layer} takes {field}[{position}], past that list's count")
        self._next_position[field] = position + 1
        self.needed[field] = max(self.needed[field], position + 1)
        options = self._choices[field]["options"]
        values = reference.get("values", options)
        if len(values) != len(options):
            raise InputError(
                f"{field} has {len(options)} options, and {len(values)} values are given"
            )
        return Lookup(self._variables[field][position], tuple(values))


def _without_stride(params: Layer, keep_chosen_stride: bool) -> Layer:
    """Returns the parameters for the blocks after a layer's first, which do not stride."""
    if keep_chosen_stride and isinstance(params.get("stride"), dict):
        return params
    later = _drop_stride(params)
    if "variant" in later and not keep_chosen_stride:
        later["variant"] = later["variant"] | {
            "values": list(map(_drop_stride, variants_of(later)))
        }
    return later


def _drop_stride(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name != "stride"}
