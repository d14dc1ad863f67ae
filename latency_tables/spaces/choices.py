"""Says which variables matter in an arch, so that equal networks get equal codes.

Two things make different codes mean one network. A variable has no effect when every slot that
reads it is gated off, as the kernel of a fourth block is at a depth of three. And two options of a
variable may map to the same values everywhere. In normal codes, a variable of the first kind is
UNUSED, and of several options of the second kind the first stands for all.
"""

from collections import defaultdict
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latency_tables.base.arrays import Flags, Indices
from latency_tables.spaces.slots import UNUSED, Slot, Variable

Encoded = NDArray[np.int16]
"""Archs as rows: a code for each variable, and then the resolution in pixels."""

_POSSIBLE_CODES = UNUSED + 1
_MAX_CACHED_MASKS = 4096


class _Switch(NamedTuple):
    """A variable that gates slots, such as a depth, and the variables that those slots read."""

    variable: int
    governed: Indices
    opens: Flags
    """Whether each code of the switch (a row) gives each governed variable (a column) an effect."""


class _Mask(NamedTuple):
    """The variables that have no effect under one setting of the switches."""

    bits: int
    """An integer with one byte for each variable, which is UNUSED or else zero."""
    unused: int
    """How many of them are UNUSED."""


class Choices:
    """The variables of a space, and what is known about their effects."""

    def __init__(self, variables: list[Variable], slots: list[Slot]) -> None:
        self.variables = variables
        self.sizes = np.array([len(variable.options) for variable in variables], dtype=np.int16)
        """How many options each variable has."""
        self.fields = {
            variable.field: range(index - variable.position, index + 1)
            for index, variable in enumerate(variables)
        }
        """The indices of each field's variables."""
        self.canonical = _canonical_codes(variables, slots)
        """For each variable (a row) and code (a column), the first code with the same effect."""

        self._always_active = np.zeros(len(variables), dtype=bool)
        for slot in slots:
            for lookup in [slot.gate] if slot.gate else slot.chosen.values():
                self._always_active[lookup.variable] = True
        self._switches = _find_switches(slots)
        self._row_starts = np.arange(len(variables)) * _POSSIBLE_CODES
        # An itemgetter needs at least one index, and it does no harm to add any.
        self._switch_codes = itemgetter(0, *(switch.variable for switch in self._switches))
        self._masks: dict[object, _Mask] = {}

    def active(self, codes: NDArray[np.integer]) -> Flags:
        """Returns, for rows of codes, whether each variable has an effect."""
        active = np.tile(self._always_active, (len(codes), 1))
        for switch in self._switches:
            active[:, switch.governed] |= switch.opens[codes[:, switch.variable]]
        return active

    def normalise(self, codes: NDArray[np.integer]) -> NDArray[np.uint8]:
        """Returns rows of codes as normal codes."""
        canonical = self.canonical.take(self._row_starts + codes)
        return np.where(self.active(codes), canonical, np.uint8(UNUSED))

    def mark_unused(self, codes: bytes) -> bytes | None:
        """Returns one arch's canonical codes as normal codes, without NumPy's overhead.

        The result is None if a variable that does have an effect was given as UNUSED.
        """
        mask = self._masks.get(self._switch_codes(codes)) or self._make_mask(codes)
        # UNUSED has all eight bits set, so a bitwise or puts it in the place of any code.
        marked = (int.from_bytes(codes) | mask.bits).to_bytes(len(codes))
        return marked if marked.count(UNUSED) == mask.unused else None

    def _make_mask(self, codes: bytes) -> _Mask:
        """Returns the mask of the variables that these codes leave unused, and caches it."""
        is_unused = ~self.active(np.frombuffer(codes, np.uint8)[None])[0]
        bits = int.from_bytes((is_unused * np.uint8(UNUSED)).tobytes())
        mask = _Mask(bits, int(is_unused.sum()))
        if len(self._masks) < _MAX_CACHED_MASKS:
            self._masks[self._switch_codes(codes)] = mask
        return mask


def _canonical_codes(variables: list[Variable], slots: list[Slot]) -> NDArray[np.uint8]:
    """Returns the table that maps each variable's codes to the first with the same effect."""
    values_of = defaultdict(list)
    for slot in slots:
        for lookup in slot.lookups:
            values_of[lookup.variable].append(lookup.values)
    canonical = np.zeros((len(variables), _POSSIBLE_CODES), dtype=np.uint8)
    for variable, values in values_of.items():
        effects = list(zip(*values, strict=True))  # This is everything that each option sets.
        canonical[variable, : len(effects)] = [effects.index(effect) for effect in effects]
    return canonical


def _find_switches(slots: list[Slot]) -> list[_Switch]:
    """Returns the variables that gate slots in which something is chosen."""
    # For each switch and each variable that it governs, these are the codes that open a slot.
    opening: defaultdict[int, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for slot in slots:
        if slot.gate:
            codes = {code for code, is_open in enumerate(slot.gate.values) if is_open}
            for lookup in slot.chosen.values():
                opening[slot.gate.variable][lookup.variable] |= codes
    switches = []
    for variable, governed in opening.items():
        opens = np.zeros((_POSSIBLE_CODES, len(governed)), dtype=bool)
        for column, codes in enumerate(governed.values()):
            opens[list(codes), column] = True
        switches.append(_Switch(variable, np.array(list(governed)), opens))
    return switches
