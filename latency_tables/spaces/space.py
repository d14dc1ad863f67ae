"""A space is a family of networks that is described by choices. An arch is one set of choices."""

from collections.abc import Iterable, Mapping, Sequence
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
from latency_tables.spaces.definitions import Definitions, Exporter, Spec
from latency_tables.spaces.slots import UNUSED, Slot, check_size, read_slots, read_variables
from latency_tables.spaces.spelling import ArchNotation, read_resolution

_UNUSED_TO_ZERO = bytes.maketrans(bytes([UNUSED]), b"\0")

ArchLike: TypeAlias = "Arch | str | Mapping[str, Any]"

# These parts of a description decide which networks it makes. Default resolutions do not.
_DEFINING_PARTS = ("channels", "choices", "order", "layers", "input", "blocks", "exports")


@dataclass(frozen=True, repr=False, slots=True)
class Arch:
    """One network of a space. `Space.parse`, `sample` and `decode` make these.

    `str(arch)` is its text form.
    """

    space: "Space"
    codes: bytes
    """The index of each variable's option, or UNUSED for a variable that has no effect."""
    resolution: int

    def __str__(self) -> str:
        return self.space.notation.write(self.codes, self.resolution)

    def __repr__(self) -> str:
        return f"Arch({self.space.name!r}, {str(self)!r})"

    def to_dict(self) -> dict[str, list[Any]]:
        """Returns OFA's form. Unused entries hold the first option, since a supernet reads them."""
        lists: dict[str, list[Any]] = {field: [] for field in self.space.choices.fields}
        for variable, code in zip(self.space.choices.variables, self.codes, strict=True):
            lists[variable.field].append(variable.options[0 if code == UNUSED else code])
        return lists | {"r": [self.resolution]}

    def by_slot(self) -> dict[str, Recipe]:
        """Returns the recipes of its blocks, by the name of the slot that each one fills."""
        shape, recipes = self.space.begin_net(self.resolution), {}
        for slot in self.space.slots:
            recipe = self.space.slot_recipe(slot, self.codes, shape)
            if recipe is None:
                continue
            block = make_block(recipe)
            if block.nodes:
                recipes[slot.name], shape = recipe, block.output
        return recipes

    def recipes(self) -> list[Recipe]:
        """Returns the recipes of its blocks, from the input to the output."""
        return list(self.by_slot().values())

    def network(self) -> Network:
        """Returns its graph of ops, which can be lowered to ONNX, TFLite or torch."""
        return make_network(self.recipes())

    @property
    def id(self) -> str:
        """A hash that is equal for archs which are the same network."""
        return self.network().key

    @property
    def counts(self) -> Counts:
        """Its parameters, MACs and activations."""
        return self.network().counts


class Space:
    """A search space. `get_space` makes one from a name, a file or a user's description.

    The constructor takes a description that has been checked before, such as a stored `spec`. If
    its blocks include torch modules that are not exported yet, it also takes their exporter.
    """

    def __init__(self, spec: Spec, exporter: Exporter | None = None) -> None:
        check_size(spec)
        # Archs are spelled in this order, so it must outlive a tool that sorts a file's keys.
        order = spec.get("order") or list(spec["choices"])
        if sorted(order) != sorted(spec["choices"]):
            raise InputError("`order` must list each of the choices once")
        spec = spec | {"order": order, "choices": {name: spec["choices"][name] for name in order}}
        self._spec, self._exporter = spec, exporter
        self._definitions = Definitions(spec, exporter)

        self.name: str = spec["name"]
        self.resolutions: tuple[int, ...] = tuple(map(read_resolution, spec["resolutions"]))
        """The resolutions that `sample` draws from, and that a table is built for."""
        self.standard_resolution: int | None = spec.get("standard_resolution")
        """The resolution of an arch that states none."""
        self.has_modules = self._definitions.has_modules
        """Whether some blocks are torch modules, which run only as ONNX."""
        self.slots = read_slots(spec)
        self.choices = Choices(read_variables(spec), self.slots)
        self.notation = ArchNotation(self.name, self.choices, self.standard_resolution)

    def __repr__(self) -> str:
        return f"Space({self.name!r})"

    def __eq__(self, other: object) -> bool:
        """Says whether both spaces make the same networks. Only a real doubt exports modules."""
        if not isinstance(other, Space) or self._outline_key != other._outline_key:
            return False
        shares_exporter = self._exporter is not None and self._exporter is other._exporter
        return shares_exporter or self.key == other.key

    def __hash__(self) -> int:
        return hash(self._outline_key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Sends the space to another process as plain data, and so without the user's code."""
        return Space, (self.spec,)

    @cached_property
    def spec(self) -> Spec:
        """The whole description, as it is stored and sent. Reading it exports every module."""
        if self._exporter is None:
            return self._spec
        return self._spec | {"exports": self._exporter.export_all()}

    @cached_property
    def key(self) -> str:
        """A hash of the networks that the space can make."""
        return digest([self.spec[part] for part in _DEFINING_PARTS if part in self.spec])

    @cached_property
    def _outline_key(self) -> str:
        """A hash like `key`, but of everything other than the exported modules."""
        return digest([self._spec.get(part) for part in _DEFINING_PARTS if part != "exports"])

    @property
    def exports_on_demand(self) -> bool:
        """Whether a block may still have to be exported from torch, which is slow."""
        return self._exporter is not None

    def at(self, resolutions: Iterable[int] | None) -> "Space":
        """Returns the same space with other `resolutions`. None keeps them."""
        if resolutions is None:
            return self
        pixels = sorted(set(map(read_resolution, resolutions)))
        return Space(self._spec | {"resolutions": pixels}, self._exporter)

    def input_shape(self, resolution: int) -> Shape:
        """Returns the shape of a net's input, without the batch."""
        sizes = self._spec.get("input") or (self._spec["channels"], "r", "r")
        return tuple(resolution if size == "r" else int(size) for size in sizes)

    def begin_net(self, resolution: int) -> Shape:
        """Gets ready to give the recipes of nets at a resolution, and returns their input shape."""
        if self._exporter:
            self._exporter.prepare(resolution)
        return self.input_shape(resolution)

    def recipe(self, block: str, params: dict[str, Any], shape: Shape) -> Recipe:
        """Returns the whole recipe of a block that a table's row shows."""
        return self._definitions.recipe(block, params, shape)

    def slot_recipe(
        self, slot: Slot, codes: Sequence[int] | Mapping[int, int], shape: Shape
    ) -> Recipe | None:
        """Returns the recipe that the codes choose for a slot, or None if they gate it off."""
        params = slot.parameters(codes)
        return None if params is None else self.recipe(params.pop("block"), params, shape)

    def parse(self, arch: ArchLike) -> Arch:
        """Returns the arch for any spelling, or raises an InputError that says what is wrong."""
        codes, resolution = self._read(arch)
        return Arch(self, codes, resolution)

    def _read(self, arch: ArchLike) -> tuple[bytes, int]:
        """Returns an arch's normal codes and resolution. `parse` and `encode` both rest on this."""
        if not isinstance(arch, Arch):
            return self.notation.read(arch)
        if arch.space is not self and arch.space != self:
            raise InputError(f"this arch belongs to {arch.space.name}, not to {self.name}")
        return arch.codes, arch.resolution

    def encode(self, archs: Iterable[ArchLike], places: Iterable[str] | None = None) -> Encoded:
        """Returns archs in any spelling as rows of integers, with 0 for an unused variable.

        An error names its arch by position, or by its entry in `places`.
        """
        if isinstance(archs, str | Mapping | Arch):
            raise InputError("expected a list of archs, and got a single one")
        archs = list(archs)
        codes, resolutions = bytearray(), list[int]()
        try:
            for normal_codes, resolution in map(self._read, archs):
                codes += normal_codes
                resolutions.append(resolution)
        except InputError as error:
            failed = len(resolutions)
            place = list(places)[failed] if places else f"arch {failed + 1} of {len(archs)}"
            raise InputError(f"{place}: {error}") from None
        return self._as_array(codes, resolutions)

    def encode_one(self, arch: ArchLike) -> Encoded:
        """Returns what `encode` does for a list of one arch, but its errors name no position."""
        codes, resolution = self._read(arch)
        return self._as_array(codes, [resolution])

    def _as_array(self, codes: bytes | bytearray, resolutions: list[int]) -> Encoded:
        """Returns a row for each arch: its codes, with zero for unused ones, and its resolution."""
        width = len(self.choices.variables)
        encoded = np.empty((len(resolutions), width + 1), dtype=np.int16)
        rows = np.frombuffer(codes.translate(_UNUSED_TO_ZERO), np.uint8)
        encoded[:, :-1] = rows.reshape(len(resolutions), width)
        encoded[:, -1] = resolutions
        return encoded

    def check(self, encoded: Encoded) -> None:
        """Refuses an array whose shape or codes `encode` could not have made."""
        sizes = self.choices.sizes
        if encoded.shape[1:] != (len(sizes) + 1,) or encoded.dtype.kind not in "iu":
            raise InputError(f"encoded archs of {self.name} are integers, {len(sizes) + 1} a row")
        if len(encoded) and (encoded.min() < 0 or (encoded[:, :-1] >= sizes).any()):
            read_resolution(int(encoded[:, -1].min()))
            row, index = np.argwhere((encoded[:, :-1] >= sizes) | (encoded[:, :-1] < 0))[0]
            variable = self.choices.variables[index]
            raise InputError(
                f"encoded arch {row + 1} has a code out of range; "
                f"{variable} indexes {listing(variable.options)}"
            )

    def decode(self, encoded: Encoded) -> list[Arch]:
        """Returns the arch of each row."""
        self.check(encoded)
        resolutions = encoded[:, -1].tolist()
        for resolution in set(resolutions):
            read_resolution(resolution)
        rows = zip(self.choices.normalise(encoded[:, :-1]), resolutions, strict=True)
        return [Arch(self, codes.tobytes(), resolution) for codes, resolution in rows]

    def texts(self, encoded: Encoded) -> list[str]:
        """Returns the text form of each row. The rows are taken to be valid."""
        codes = map(bytes, self.choices.normalise(encoded[:, :-1]))
        return list(map(self.notation.write, codes, encoded[:, -1].tolist()))

    def sample_encoded(self, count: int, seed: int | np.random.Generator | None = None) -> Encoded:
        """Returns random rows, in which each choice and the resolution are drawn uniformly."""
        if count < 0:
            raise InputError(f"cannot draw {count} archs")
        sizes = np.append(self.choices.sizes, len(self.resolutions))
        rng = np.random.default_rng(seed)
        encoded = rng.integers(sizes, size=(count, len(sizes)), dtype=np.int16)
        encoded[:, -1] = np.array(self.resolutions)[encoded[:, -1]]
        return encoded

    def sample(self, count: int, seed: int | np.random.Generator | None = None) -> list[Arch]:
        """Returns random archs, in which each choice and the resolution are drawn uniformly."""
        return self.decode(self.sample_encoded(count, seed))

    def distinct(self, nets: Encoded) -> Encoded:
        """Returns the rows in their order, without those that spell an earlier row's arch."""
        normal = np.column_stack([self.choices.normalise(nets[:, :-1]), nets[:, -1]])
        _, first_rows = np.unique(normal, axis=0, return_index=True)
        return nets[np.sort(first_rows)]

    def smallest(self) -> Arch:
        """Returns the arch with the first, and so the lightest, of every option and resolution."""
        return self.decode(np.array([[*np.zeros_like(self.choices.sizes), self.resolutions[0]]]))[0]

    def largest(self) -> Arch:
        """Returns the arch with the last, and so the heaviest, of every option and resolution."""
        return self.decode(np.array([[*self.choices.sizes - 1, self.resolutions[-1]]]))[0]
