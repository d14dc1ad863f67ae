"""Checks a user's description of a space, and fills in what it leaves out."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from latency_tables.base.identifiers import SPACE_NAME
from latency_tables.errors import InputError, listing
from latency_tables.network import ops
from latency_tables.network.block_types import RESERVED_BLOCK_TYPES
from latency_tables.network.steps import EXPORTED, JOINS
from latency_tables.spaces import slots
from latency_tables.spaces.builtin_spaces import is_space
from latency_tables.spaces.definitions import Spec
from latency_tables.spaces.layout import check_blocks
from latency_tables.spaces.problems import first_problem
from latency_tables.spaces.slots import Layer
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import (
    MAX_RESOLUTION,
    MIN_RESOLUTION,
    RESOLUTION_KEYS,
    read_resolution,
)
from latency_tables.spaces.tidying import Tidier

_KERNEL_TABLE_NAME = "ops"  # Commands take this where a space's name goes, as in `build ops`.
_RESERVED_FIELDS = (*RESOLUTION_KEYS, "wid", "arch", "subnet")
_MAX_STEPS = 256
_MAX_LIST_ENTRIES = 256

_Word = Annotated[str, Field(pattern=r"^[a-z0-9_][a-z0-9_.-]{0,63}$")]
_Size = Annotated[int, Field(ge=1, le=65_536)]


class _Choice(BaseModel):
    """One choice in a space's description: its options, and how many variables take them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    count: int | None = Field(None, ge=1, le=slots.MAX_VARIABLES)
    options: list[StrictBool | StrictInt | float | _Word] = Field(
        min_length=1, max_length=slots.MAX_OPTIONS
    )


class _Layer(BaseModel):
    """One layer in a space's description. Further keys, such as its block's parameters, pass."""

    model_config = ConfigDict(extra="allow")
    name: _Word | None = None
    block: _Word | None = None
    repeat: int = Field(1, ge=1, le=slots.MAX_SLOTS)


class _Step(BaseModel):
    """One step of a block that a description defines. Its other keys are the op's arguments."""

    model_config = ConfigDict(extra="allow")
    op: _Word


class _Description(BaseModel):
    """The outline of a description. `_complete` checks what depends on several parts."""

    model_config = ConfigDict(extra="forbid")
    name: str = Field(pattern=SPACE_NAME)
    description: str | None = Field(None, max_length=500)
    channels: _Size | None = None
    input: list[_Size | Literal["r"]] | None = Field(None, min_length=1, max_length=4)
    resolutions: list[int] | None = None
    standard_resolution: int | None = None
    choices: dict[_Word, _Choice] = Field(min_length=1)
    order: list[_Word] | None = None
    blocks: dict[_Word, Annotated[list[_Step], Field(min_length=1, max_length=_MAX_STEPS)]] = {}
    exports: dict[_Word, Annotated[list[_Step], Field(min_length=1, max_length=1)]] = {}
    layers: list[_Layer] = Field(min_length=1, max_length=slots.MAX_SLOTS)


def described_space(description: Any, name: str) -> Space:
    """Returns the space that a user describes. `name` is for a description that has none.

    Every block is made, so that a mistake shows at once. Torch modules are the exception, as they
    are slow to export: only those of the smallest net are tried now, and the rest when needed.
    """
    if not isinstance(description, Mapping):
        raise InputError("a space is a mapping with the keys choices and layers")
    tidier = Tidier()
    spec = _complete(_validate({"name": name} | tidier.tidy(description)))
    if not tidier.modules:
        space = Space(spec)
        check_blocks(space)
        return space

    from latency_tables.spaces.exporting import ModuleExporter

    spec["exports"] = {}  # `Space.spec` fills these in.
    space = Space(spec, ModuleExporter(spec, tidier.modules))
    space.smallest().recipes()
    return space


def _validate(given: dict[str, Any]) -> Spec:
    """Expands the short forms in a tidy description, and checks it against `_Description`."""
    if isinstance(given.get("choices"), dict):
        if len(given["choices"]) > slots.MAX_VARIABLES:
            raise InputError(f"a space has 1 to {slots.MAX_VARIABLES} choices")
        given["choices"] = {
            field: {"options": choice} if isinstance(choice, list) else choice
            for field, choice in given["choices"].items()
        }
    if isinstance(given.get("resolutions"), int):
        given["resolutions"] = [given["resolutions"]]
    try:
        return _Description.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise InputError(first_problem(error, _Description.model_fields)) from None


def _complete(spec: Spec) -> Spec:
    """Checks the parts of a description against each other, and fills in the defaults."""
    if is_space(spec["name"]) or spec["name"] == _KERNEL_TABLE_NAME:
        raise InputError(f"{spec['name']} is the name of a built-in space; set another `name`")
    spec["description"] = spec.get("description") or ""
    _complete_input(spec)
    _check_own_blocks(spec)
    for number, layer in enumerate(spec["layers"], 1):
        layer["name"] = layer.get("name") or f"layer{number}"
        _check_layer(layer)
    name, uses = Counter(layer["name"] for layer in spec["layers"]).most_common(1)[0]
    if uses > 1:
        raise InputError(f"{uses} layers are named {name}")
    slots.check_size(spec)
    for layer in spec["layers"]:
        if "depth" in layer:
            _complete_repeat(layer, spec)
    slots.check_size(spec)  # The repeats have grown.
    _complete_choices(spec)
    return spec


def _complete_input(spec: Spec) -> None:
    """Settles the shape of the input and the resolutions."""
    if spec.get("input") and spec.get("channels"):
        raise InputError("give either channels, for square images, or input")
    if not spec.get("input"):
        spec["channels"] = spec.get("channels") or 3
    elif "r" not in spec["input"]:
        # Every arch has a resolution, though here it changes nothing.
        spec["resolutions"] = [min(max([MIN_RESOLUTION, *spec["input"][1:]]), MAX_RESOLUTION)]
    if not spec.get("resolutions"):
        raise InputError("resolutions is missing: list the sizes of the input, as in [96, 128]")
    spec["resolutions"] = sorted(set(spec["resolutions"]))
    if len(spec["resolutions"]) == 1:
        spec.setdefault("standard_resolution", spec["resolutions"][0])
    if spec.get("standard_resolution") is not None:
        read_resolution(spec["standard_resolution"])


def _check_own_blocks(spec: Spec) -> None:
    """Checks the names of the user's blocks, and the ONNX graph of each exported step."""
    for part in ("blocks", "exports"):
        for name, steps in spec.get(part, {}).items():
            if name in RESERVED_BLOCK_TYPES or name in JOINS or name in ops.ACTIVATIONS:
                raise InputError(f"{part} > {name}: latlab has a block or an op of that name")
            for step in steps:
                if step["op"] == EXPORTED:
                    # This imports onnx, which most descriptions have no need of.
                    from latency_tables.spaces.exported_steps import check_exported_step

                    check_exported_step(step, f"{part} > {name}")


def _check_layer(layer: Layer) -> None:
    """Checks that each parameter is a plain value, or a well-formed reference to a choice."""
    place = f"layer {layer['name']}"
    for key, value in layer.items():
        if _is_value(value) and key not in ("depth", "variant"):
            continue
        if not _is_reference(value):
            raise InputError(
                f"{place}: write {key} as {{choice: NAME}}, with `values` or `index` if need be"
            )
        values = value.get("values", [])
        if key != "variant" and not all(map(_is_value, values)):
            raise InputError(f"{place}: the values of {key} are numbers, words or pairs")
        if key == "variant" and not (values and all(map(_is_variant, values))):
            raise InputError(f"{place}: the values of a variant are mappings of parameters")
    for variant in slots.variants_of(layer) or [{}]:
        if not isinstance(variant.get("block", layer.get("block")), str):
            raise InputError(f"{place}: it has no block")


def _is_value(value: Any) -> bool:
    """Says whether this is a number, a word, or a short list of those."""
    entries = value if isinstance(value, list) else [value]
    is_nested = any(isinstance(entry, dict | list) for entry in entries)
    return len(entries) <= _MAX_LIST_ENTRIES and not is_nested


def _is_reference(value: Any) -> bool:
    """Says whether a value is a well-formed reference to one of the space's choices."""
    return (
        isinstance(value, dict)
        and value.keys() <= {"choice", "index", "values"}
        and isinstance(value.get("choice"), str)
        and type(value.get("index", 0)) is int
        and isinstance(value.get("values", []), list)
    )


def _is_variant(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_value, value.values()))


def _complete_repeat(layer: Layer, spec: Spec) -> None:
    """Gives a layer with a `depth` as many slots as its greatest depth, unless it has more."""
    depth = layer["depth"]
    # An unknown choice is reported later, along with the known ones.
    depths = depth.get("values") or spec["choices"].get(depth["choice"], {}).get("options", [1])
    if not all(type(blocks) is int and blocks >= 0 for blocks in depths) or not max(depths):
        raise InputError(f"layer {layer['name']}: a depth is a whole number of blocks")
    if layer.setdefault("repeat", max(depths)) < max(depths):
        raise InputError(f"layer {layer['name']}: its depth can be more than its repeat")


def _complete_choices(spec: Spec) -> None:
    """Checks each list of choices, and makes one with no `count` as long as the layers need."""
    choices = spec["choices"]
    for field, choice in choices.items():
        if field in _RESERVED_FIELDS:
            raise InputError(
                f"choices > {field}: a choice cannot be named {listing(_RESERVED_FIELDS)}"
            )
        options = choice["options"]
        spellings = {str(option).lower() for option in options}
        if min(len(set(options)), len(spellings)) < len(options):
            raise InputError(f"choices > {field}: an option is listed twice")
    needed = slots.needed_counts(spec)
    for field, choice in choices.items():
        if not needed[field]:
            raise InputError(f"choices > {field}: no layer lets it make a difference")
        choices[field] = {
            "count": choice.get("count") or needed[field],
            "options": choice["options"],
        }
