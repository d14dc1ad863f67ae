"""Which variables matter in a given arch, so that equal networks get equal codes."""

import numpy as np
from numpy.typing import NDArray

from latency_tables.spaces.slots import UNUSED, Lookup, Slot, Variable

# One row per arch: a code for each variable, then the resolution in pixels.
Encoded = NDArray[np.int16]

_UNUSED = np.uint8(UNUSED)
_REMEMBERED = 4096


class Choices:
    def __init__(self, variables: list[Variable], slots: list[Slot]) -> None:
        self.variables = variables
        self.sizes = np.array([len(v.options) for v in variables], dtype=np.int16)
        self.fields: dict[str, range] = {}
        for at, variable in enumerate(variables):
            self.fields[variable.field] = range(at - variable.position, at + 1)

        effects: list[list[Lookup]] = [[] for _ in variables]
        gates: list[list[Lookup | None]] = [[] for _ in variables]
        for slot in slots:
            for lookup in slot.lookups:
                effects[lookup.variable].append(lookup)
                gates[lookup.variable].append(None if lookup is slot.gate else slot.gate)
        self._always = np.array([None in found for found in gates], dtype=bool)
        # Each (gate variable, code) opens some variables.
        self._switches = sorted({gate.variable for found in gates for gate in found if gate})
        self._opens = np.zeros((len(self._switches), UNUSED + 1, len(variables)), dtype=bool)
        for at, found in enumerate(gates):
            for gate in filter(None, found):
                self._opens[self._switches.index(gate.variable), : len(gate.values), at] |= (
                    gate.values
                )
        self._closed: dict[bytes, NDArray[np.uint8]] = {}
        self._turns = np.arange(len(self._switches))
        self._offsets = np.arange(len(variables)) * (UNUSED + 1)
        # Options with the same effect everywhere collapse into the first of them.
        self._canonical = np.zeros((len(variables), UNUSED + 1), dtype=np.uint8)
        for at, variable in enumerate(variables):
            seen = [[e.values[code] for e in effects[at]] for code in range(len(variable.options))]
            self._canonical[at, : len(seen)] = [seen.index(effect) for effect in seen]

    def active(self, codes: NDArray[np.integer]) -> NDArray[np.bool_]:
        """For rows of codes, which variables have an effect."""
        opened = self._opens[self._turns, codes[:, self._switches]]
        active: NDArray[np.bool_] = opened.any(axis=1) | self._always
        return active

    def normalise(self, codes: NDArray[np.integer]) -> NDArray[np.uint8]:
        """Canonical codes, with UNUSED wherever a variable has no effect."""
        return np.where(self.active(codes), self._canonical.take(self._offsets + codes), _UNUSED)

    def normal(self, codes: bytes) -> bytes:
        """`normalise` for one arch, where NumPy's overhead would be most of the work."""
        closed = self._closed.get(switches := bytes(map(codes.__getitem__, self._switches)))
        row = np.frombuffer(codes, np.uint8)
        if closed is None:
            closed = ~self.active(row[None])[0] * _UNUSED
            if len(self._closed) < _REMEMBERED:
                self._closed[switches] = closed
        return bytes((self._canonical.take(self._offsets + row) | closed).tobytes())
