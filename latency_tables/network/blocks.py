"""A recipe names one block, and `make_block` builds the block's graph from it."""

import inspect
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from latency_tables.errors import InputError, excerpt, listing
from latency_tables.network.block_types import BLOCK_TYPES, FLAGS, read_flag
from latency_tables.network.graph import Block, BlockBuilder, Network
from latency_tables.network.ops import Shape
from latency_tables.network.steps import add_steps
from latency_tables.network.swaps import SWAP

DEFINITION = "definition"
"""The parameter that holds the steps of a user's own block, as JSON."""

_CHARS_PER_OP = 100  # This much of a definition takes about the time and memory of one op.
_MAX_CACHED_SIZE = 100_000  # In units of `block_size`, which makes about 100 MB.


class Recipe(NamedTuple):
    """A block by its type, its parameters and the shape of its input."""

    block: str
    params: tuple[tuple[str, Any], ...]
    input: Shape

    @classmethod
    def of(cls, block: str, params: Any, shape: Iterable[int]) -> "Recipe":
        """Makes a hashable recipe from plain JSON values. `params` is a mapping, or pairs."""
        pairs = (
            (name, tuple(value) if isinstance(value, list) else value)
            for name, value in dict(params).items()
        )
        return cls(block, tuple(sorted(pairs)), tuple(shape))

    @property
    def shown(self) -> dict[str, Any]:
        """The parameters as a table or a message shows them, which is without the definition."""
        return {name: value for name, value in self.params if name != DEFINITION}


def make_block(recipe: Recipe) -> Block:
    """Returns the block that a recipe names, or raises an InputError if it cannot be made."""
    return _CACHE.blocks.get(recipe) or _CACHE.add(recipe, _build(recipe))


def make_network(recipes: Iterable[Recipe]) -> Network:
    """Returns the chain of the recipes' blocks."""
    return Network(tuple(map(make_block, recipes)))


def block_size(recipe: Recipe, block: Block) -> int:
    """Returns what it costs to build and keep a block: a unit for each op and each parameter."""
    size = len(block.nodes) + 1
    for _, value in recipe.params:
        if isinstance(value, str):
            size += 1 + len(value) // _CHARS_PER_OP
        else:
            size += len(value) if isinstance(value, tuple) else 1
    return size


class _BlockCache:
    """Keeps recent blocks. It limits their total size, since one may hold thousands of ops."""

    def __init__(self) -> None:
        self.blocks: dict[Recipe, Block] = {}
        self._size = 0

    def add(self, recipe: Recipe, block: Block) -> Block:
        """Keeps the block and returns it. A cache that is full starts again from nothing."""
        if self._size > _MAX_CACHED_SIZE:
            self.blocks, self._size = {}, 0
        self.blocks[recipe] = block
        self._size += block_size(recipe, block)
        return block


_CACHE = _BlockCache()


def _build(recipe: Recipe) -> Block:
    """Makes a recipe's block, from a built-in type or from the steps that define it."""
    params = dict(recipe.params)
    definition, swaps = params.pop(DEFINITION, None), params.pop(SWAP, "")
    if definition is None and recipe.block not in BLOCK_TYPES:
        raise InputError(f"unknown block {excerpt(recipe.block)}; there are {listing(BLOCK_TYPES)}")
    try:
        # The builder swaps each op as it is added, so nothing else may swap it.
        builder = BlockBuilder(recipe.input, swaps)
        if definition is None:
            flags = {name: read_flag(name, params[name]) for name in FLAGS if name in params}
            BLOCK_TYPES[recipe.block](builder, **params | flags)
        else:
            add_steps(builder, json.loads(definition), params | {SWAP: swaps}, _make_part)
    except InputError:
        raise
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        # The parameters are a user's, so any of these means that one has the wrong type or name.
        hint = "" if definition else f"; it takes {listing(_parameters(recipe.block))}"
        raise InputError(
            f"{recipe.block} cannot be made of {excerpt(params)} on shape {recipe.input} "
            f"({error}){hint}"
        ) from error
    return builder.block()


def _make_part(block: str, params: dict[str, Any], shape: Shape) -> Block:
    return make_block(Recipe.of(block, params, shape))


def _parameters(block: str) -> list[str]:
    """Returns the names of the parameters that a layer may give to a built-in block type."""
    _, *parameters = inspect.signature(BLOCK_TYPES[block]).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
