"""Checks a user's description of a space, and fills in what it leaves out."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from latency_tables.base.identifiers import SPACE_NAME
from latency_tables.errors import InputError, excerpt, listing
from latency_tables.kernels import OPS
from latency_tables.network import ops, steps
from latency_tables.network.blocks import BLOCK_TYPES, DEFINITION, make_block
from latency_tables.spaces import slots
from latency_tables.spaces.builtin_spaces import is_space
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.spaces.spelling import RESOLUTION_KEYS

MAX_VALUES, MAX_DEPTH = 500_000, 8
MAX_BLOCK_PARAMS = 250_000_000
_RESERVED = (*RESOLUTION_KEYS, "wid", "arch", "subnet")

Word = Annotated[str, Field(pattern=r"^[a-z0-9_][a-z0-9_.-]{0,63}$")]
Size = Annotated[int, Field(ge=1, le=65_536)]
Modules = dict[str, Callable[..., Any]]


class _Choice(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    count: int | None = Field(None, ge=1, le=slots.MAX_VARIABLES)
    options: list[StrictBool | StrictInt | float | Word] = Field(min_length=1)


class _Layer(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: Word | None = None
    block: Word | None = None
    repeat: int = Field(1, ge=1, le=slots.MAX_SLOTS)


class _Step(BaseModel):
    model_config = ConfigDict(extra="allow")
    op: Word


class _Description(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(pattern=SPACE_NAME)
    description: str | None = Field(None, max_length=500)
    channels: Size | None = None
    input: list[Size | Literal["r"]] | None = Field(None, min_length=1, max_length=4)
    resolutions: list[int] | None = None
    standard_resolution: int | None = None
    choices: dict[Word, _Choice] = Field(min_length=1)
    order: list[Word] | None = None
    blocks: dict[Word, Annotated[list[_Step], Field(min_length=1, max_length=256)]] = {}
    exports: dict[Word, Annotated[list[_Step], Field(min_length=1, max_length=1)]] = {}
    layers: list[_Layer] = Field(min_length=1)


def described_space(description: Any, name: str) -> Space:
    """`name` is for a description that has none. Blocks that are torch modules are exported."""
    if not isinstance(description, Mapping):
        raise InputError("a space is a mapping with the keys choices and layers")
    modules: Modules = {}
    spec = _spec({"name": name} | _Tidier(modules).tidy(description))
    if is_space(spec["name"]) or spec["name"] == OPS:
        raise InputError(f"{spec['name']} is the name of a built-in space; set another `name`")
    if modules:
        from latency_tables.spaces.exporting import exports_of

        spec["exports"] = exports_of(Space(spec), modules)
    layout = lay_out(space := Space(spec))
    if layout.slots[0].rows.min() < 0:
        raise InputError(f"the first layer, {layout.slots[0].name}, must always hold a block")
    for recipe in layout.recipes:
        if (params := make_block(recipe).counts.params) > MAX_BLOCK_PARAMS:
            raise InputError(
                f"a {recipe.block} has {params:,} parameters, over {MAX_BLOCK_PARAMS:,}"
            )
    return space


class _Tidier:
    """Lowers the case of keys and words, and puts names in the place of torch modules."""

    def __init__(self, modules: Modules) -> None:
        self._modules, self._left = modules, MAX_VALUES

    def tidy(self, value: Any, depth: int = 0, place: str = "") -> Any:
        self._left -= 1  # YAML's anchors can make a short file hold any number of values
        if self._left < 0 or depth > MAX_DEPTH:
            raise InputError(
                f"a space holds at most {MAX_VALUES:,} values, {MAX_DEPTH} levels deep"
            )
        if isinstance(value, Mapping):
            keys = [str(key).strip().lower() for key in value]
            for key in (
                key for key, count in Counter(keys).items() if count > 1 or key == DEFINITION
            ):
                raise InputError(f"the key {excerpt(key)} is given twice, or is reserved")
            return {
                key: each if key in ("description", "fragment") else self.tidy(each, depth + 1, key)
                for key, each in zip(keys, value.values(), strict=True)
            }
        if isinstance(value, list | tuple | range):
            return [self.tidy(each, depth + 1) for each in value]
        if isinstance(value, str):
            word = value.strip().lower()
            return (
                float(word) if re.fullmatch(r"\d+e-\d+", word) else word
            )  # YAML takes 1e-3 for text
        if callable(value):
            name = re.sub(r"\W+", "", getattr(value, "__name__", "module")).lower()
            name += "" if place == "block" else ".fn"  # so that no word is taken for it
            while name in BLOCK_TYPES or self._modules.setdefault(name, value) is not value:
                name += "_"
            return name
        if value is None or isinstance(value, int | float):
            return value
        raise InputError(f"{excerpt(value)} is no number, word or list")


def _spec(given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(choices := given.get("choices"), dict):
        given["choices"] = {
            k: {"options": v} if isinstance(v, list) else v for k, v in choices.items()
        }
    if isinstance(given.get("resolutions"), int):
        given["resolutions"] = [given["resolutions"]]
    try:
        spec = _Description(**given).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        parts = (part + 1 if isinstance(part, int) else part[:40] for part in first["loc"][:4])
        known = f"; there are {listing(_Description.model_fields)}" * (len(first["loc"]) == 1)
        problem = f"unknown key{known}" if first["type"] == "extra_forbidden" else first["msg"]
        raise InputError(f"{' > '.join(map(str, parts))}: {problem}") from None

    spec["description"] = spec.get("description") or ""
    if spec.get("input") and spec.get("channels"):
        raise InputError("give either channels, for square images, or input")
    if not spec.get("input"):
        spec["channels"] = spec.get("channels") or 3
    elif "r" not in spec["input"]:  # every arch has a resolution, though here it changes nothing
        spec["resolutions"] = [min(max(*spec["input"][1:], 8), 1024)]
    if not spec.get("resolutions"):
        raise InputError("resolutions is missing: list the sizes of the input, as in [96, 128]")
    spec["resolutions"] = sorted(set(spec["resolutions"]))
    if len(spec["resolutions"]) == 1:
        spec.setdefault("standard_resolution", spec["resolutions"][0])
    for name in spec.get("blocks", {}).keys() & {*BLOCK_TYPES, *steps.JOINS, *ops.ACTIVATIONS}:
        raise InputError(f"blocks > {name}: latlab has a block or an op of that name")
    for number, layer in enumerate(spec["layers"], 1):
        layer["name"] = layer.get("name") or f"layer{number}"
        _check_layer(layer)
    for name, count in Counter(layer["name"] for layer in spec["layers"]).items():
        if count > 1:
            raise InputError(f"{count} layers are named {name}")
    _count_choices(spec)
    return spec


def _check_layer(layer: dict[str, Any]) -> None:
    def refuse(problem: str) -> None:
        raise InputError(f"layer {layer['name']}: {problem}")

    def is_value(value: Any) -> bool:
        listed = value if isinstance(value, list) else [value]
        return not any(isinstance(each, dict | list) for each in listed)

    for key, value in layer.items():
        if not isinstance(value, dict) and key not in ("depth", "variant") and is_value(value):
            continue
        if not (
            isinstance(value, dict)
            and isinstance(value.get("choice"), str)
            and value.keys() <= {"choice", "index", "values"}
            and type(value.get("index", 0)) is int
            and isinstance(values := value.get("values", []), list)
        ):
            refuse(f"write {key} as {{choice: NAME}}, with `values` or `index` if need be")
        elif key != "variant":
            if not all(map(is_value, values)):
                refuse(f"the values of {key} are numbers, words or pairs")
        elif not values or not all(
            isinstance(v, dict) and all(map(is_value, v.values())) for v in values
        ):
            refuse("the values of a variant are mappings of parameters")
    variants = layer.get("variant", {}).get("values", [{}])
    if not layer.get("block") and not all("block" in variant for variant in variants):
        refuse("it has no block")


def _count_choices(spec: dict[str, Any]) -> None:
    """A list of choices is as long as the layers need, unless it says otherwise."""
    choices = spec["choices"]
    for name, choice in choices.items():
        if name in _RESERVED:
            raise InputError(f"choices > {name}: a choice cannot be named {listing(_RESERVED)}")
        if len(set(choice["options"])) < len(choice["options"]):
            raise InputError(f"choices > {name}: an option is listed twice")
    slots.check_size(spec | {"choices": {k: v | {"count": 1} for k, v in choices.items()}})
    for layer in (layer for layer in spec["layers"] if "depth" in layer):
        depth = layer["depth"]
        depths = depth.get("values") or choices.get(depth["choice"], {}).get("options", [1])
        if not all(type(each) is int and each >= 0 for each in depths) or not max(depths):
            raise InputError(f"layer {layer['name']}: a depth is a whole number of blocks")
        if layer.setdefault("repeat", max(depths)) < max(depths):
            raise InputError(f"layer {layer['name']}: its depth can be more than its repeat")
    slots.check_size(spec | {"choices": {k: v | {"count": 1} for k, v in choices.items()}})
    roomy = {k: {"count": v.get("count") or slots.MAX_VARIABLES} | {"options": v["options"]}
             for k, v in choices.items()}  # fmt: skip
    variables = slots.read_variables({"choices": roomy})
    placed = slots.read_slots(spec | {"choices": roomy}, variables)
    used = [variables[lookup.variable] for slot in placed for lookup in slot.lookups]
    for name, choice in choices.items():
        positions = [variable.position for variable in used if variable.field == name]
        if not positions:
            raise InputError(f"choices > {name}: no layer lets it make a difference")
        choices[name] = {
            "count": choice.get("count") or max(positions) + 1,
            "options": choice["options"],
        }
