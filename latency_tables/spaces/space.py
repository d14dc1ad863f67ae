"""A space is a family of networks described by choices; an arch is one set of choices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError, listing
from latency_tables.network.blocks import Recipe, make_block, make_network
from latency_tables.network.graph import Counts, Network
from latency_tables.network.ops import Shape
from latency_tables.spaces.choices import Choices, Encoded
from latency_tables.spaces.slots import UNUSED, check_size, read_slots, read_variables
from latency_tables.spaces.spelling import (
    MAX_RESOLUTION,
    MIN_RESOLUTION,
    Speller,
    read_resolution,
)

ArchLike: TypeAlias = "Arch | str | Mapping[str, Any]"


@dataclass(frozen=True, repr=False)
class Arch:
    """Made by `Space.parse`, `sample` and `decode`. `str(arch)` is its text form."""

    space: "Space"
    codes: bytes
    resolution: int

    def _values(self, field: str) -> list[Any]:
        variables = self.space.choices.variables
        return [
            variables[at].options[self.codes[at] * (self.codes[at] != UNUSED)]
            for at in self.space.choices.fields[field]
        ]

    def __str__(self) -> str:
        return self.space.speller.write(self.codes, self.resolution)

    def __repr__(self) -> str:
        return f"Arch({self.space.name!r}, {str(self)!r})"

    def to_dict(self) -> dict[str, list[Any]]:
        """OFA's form. Unused slots hold the first option, since a supernet reads them too."""
        return {f: self._values(f) for f in self.space.choices.fields} | {"r": [self.resolution]}

    def by_slot(self) -> dict[str, Recipe]:
        """Its blocks, by the name of the slot that each one fills."""
        shape, recipes = self.space.input_shape(self.resolution), {}
        for slot in self.space.slots:
            recipe = slot.recipe(self.codes, shape)
            if recipe and (block := make_block(recipe)).nodes:
                recipes[slot.name] = recipe
                shape = block.output
        return recipes

    def recipes(self) -> list[Recipe]:
        return list(self.by_slot().values())

    def network(self) -> Network:
        return make_network(self.recipes())

    @property
    def id(self) -> str:
        """Equal for archs that are the same network, however they were spelled."""
        return self.network().key

    @property
    def counts(self) -> Counts:
        return self.network().counts


class Space:
    def __init__(self, spec: dict[str, Any]) -> None:
        check_size(spec)
        # Archs are spelled in this order, so it must outlive a tool that sorts a file's keys.
        order = spec.get("order") or list(spec["choices"])
        if sorted(order) != sorted(spec["choices"]):
            raise InputError("`order` must list each of the choices once")
        self.spec = spec = spec | {
            "order": order,
            "choices": {n: spec["choices"][n] for n in order},
        }
        self.name: str = spec["name"]
        self.resolutions: tuple[int, ...] = tuple(map(read_resolution, spec["resolutions"]))
        self.standard_resolution: int | None = spec.get("standard_resolution")
        variables = read_variables(spec)
        self.slots = read_slots(spec, variables)
        self.choices = Choices(variables, self.slots)
        self.speller = Speller(self.name, self.choices, spec.get("standard_resolution"))

    def __repr__(self) -> str:
        return f"Space({self.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> str:
        """A hash of the networks the space can make. Default resolutions play no part."""
        parts = ("channels", "choices", "order", "layers", "input", "blocks", "exports")
        return digest([self.spec[part] for part in parts if part in self.spec])

    def input_shape(self, resolution: int) -> Shape:
        sizes = self.spec.get("input") or (self.spec["channels"], "r", "r")
        return tuple(resolution if size == "r" else int(size) for size in sizes)

    def recipe(self, block: str, params: dict[str, Any], shape: Shape) -> Recipe:
        """Returns the whole recipe of a block that a table's row shows."""
        return self.slots[0].recipe_of(block, params, shape)

    def at(self, resolutions: Iterable[int] | None) -> "Space":
        """The same space, sampling other resolutions."""
        if resolutions is None:
            return self
        pixels = sorted({read_resolution(r) for r in resolutions})
        return Space(self.spec | {"resolutions": pixels})

    def parse(self, arch: ArchLike) -> Arch:
        if isinstance(arch, Arch):
            if arch.space is not self and arch.space != self:
                raise InputError(f"this arch belongs to {arch.space.name}, not to {self.name}")
            return arch
        return Arch(self, *self.speller.read(arch))

    def skim(self, arch: ArchLike) -> tuple[bytes, int]:
        """Codes and resolution with the least work. Codes may be UNUSED where they must not be."""
        skimmed = None if type(arch) is Arch else self.speller.skim(arch)
        if skimmed is None:
            parsed = self.parse(arch)
            return parsed.codes, parsed.resolution
        return skimmed

    def texts(self, encoded: Encoded) -> list[str]:
        """The text form of each checked arch."""
        codes = map(bytes, self.choices.normalise(encoded[:, :-1]))
        return list(map(self.speller.write, codes, encoded[:, -1].tolist()))

    def encode(self, archs: Iterable[ArchLike], places: Iterable[str] | None = None) -> Encoded:
        """Archs as rows of integers. An error names its arch by position, or by `places`."""
        if isinstance(archs, str | Mapping | Arch):
            raise InputError("expected a list of archs, and got a single one")
        archs = list(archs)
        skimmed: list[tuple[bytes, int]] = []
        at = 0
        try:
            try:
                for arch in archs:
                    skimmed.append(self.skim(arch))  # noqa: PERF401 - the count locates an error
            finally:
                at = len(skimmed)
            flat = bytearray().join([codes for codes, _ in skimmed])
            codes = np.frombuffer(flat, np.uint8).reshape(len(archs), len(self.choices.sizes))
            doubtful = (self.choices.active(codes) & (codes == UNUSED)).any(axis=1)
            for at in np.flatnonzero(doubtful).tolist():
                codes[at] = list(self.parse(archs[at]).codes)
        except InputError as error:
            place = list(places)[at] if places else f"arch {at + 1} of {len(archs)}"
            raise InputError(f"{place}: {error}") from None
        encoded = np.empty((len(archs), codes.shape[1] + 1), dtype=np.int16)
        encoded[:, :-1] = codes * (codes != UNUSED)
        encoded[:, -1] = [resolution for _, resolution in skimmed]
        return encoded

    def check(self, encoded: Encoded) -> None:
        """Refuses an array that `encode` could not have made."""
        sizes = self.choices.sizes
        if (
            encoded.ndim != 2
            or encoded.shape[1] != len(sizes) + 1
            or encoded.dtype.kind not in "iu"
        ):
            raise InputError(f"encoded archs of {self.name} are integers, {len(sizes) + 1} a row")
        if len(encoded) and (encoded.min() < 0 or (encoded[:, :-1] >= sizes).any()):
            negative = encoded.min(axis=1, keepdims=True) < 0
            row, at = np.argwhere((encoded[:, :-1] >= sizes) | negative)[0]
            variable = self.choices.variables[at]
            raise InputError(
                f"encoded arch {row + 1} has a code out of range; "
                f"{variable} indexes {listing(variable.options)}"
            )

    def decode(self, encoded: Encoded) -> list[Arch]:
        self.check(encoded)
        pixels = encoded[:, -1]
        for odd in pixels[(pixels < MIN_RESOLUTION) | (pixels > MAX_RESOLUTION)][:1]:
            read_resolution(int(odd))
        codes = self.choices.normalise(encoded[:, :-1])
        return [Arch(self, c.tobytes(), r) for c, r in zip(codes, pixels.tolist(), strict=True)]

    def sample_encoded(self, count: int, seed: int | np.random.Generator | None = None) -> Encoded:
        """Each choice, and the resolution, drawn uniformly."""
        if count < 0:
            raise InputError(f"cannot draw {count} archs")
        sizes = np.append(self.choices.sizes, len(self.resolutions))
        rng = np.random.default_rng(seed)
        encoded = rng.integers(sizes, size=(count, len(sizes)), dtype=np.int16)
        encoded[:, -1] = np.array(self.resolutions)[encoded[:, -1]]
        return encoded

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> list[Arch]:
        return self.decode(self.sample_encoded(count, seed))

    def distinct(self, nets: Encoded) -> Encoded:
        """The first of each network, in their order."""
        codes = np.column_stack([self.choices.normalise(nets[:, :-1]), nets[:, -1]])
        return nets[np.sort(np.unique(codes, axis=0, return_index=True)[1])]

    def smallest(self) -> Arch:
        """The first, and so the lightest, option everywhere, at the lowest resolution."""
        return self.decode(np.array([[*self.choices.sizes * 0, self.resolutions[0]]]))[0]

    def largest(self) -> Arch:
        return self.decode(np.array([[*self.choices.sizes - 1, self.resolutions[-1]]]))[0]
