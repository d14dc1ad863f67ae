"""Finds the steps of a space's own blocks, and puts them into recipes."""

import json
from typing import Any, Protocol

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError
from latency_tables.network.block_types import RESERVED_BLOCK_TYPES
from latency_tables.network.blocks import DEFINITION, Recipe
from latency_tables.network.ops import Shape
from latency_tables.network.steps import Step
from latency_tables.network.swaps import SWAP

Spec = dict[str, Any]
"""A space's description as plain JSON, checked and with nothing left out.

This is the form in which files and servers keep a space. docs/own-spaces.md explains its keys.
"""


class Exporter(Protocol):
    """Turns the torch modules of a space into steps when they are first needed."""

    def steps_of(self, recipe: Recipe) -> str | None:
        """Returns a module's steps as JSON, or None if the recipe is not that of a module."""

    def prepare(self, resolution: int) -> None:
        """Is called before the blocks of a net at this resolution are asked for."""

    def export_all(self) -> dict[str, list[Step]]:
        """Returns the steps of every module in the space, by `export_key`."""


def export_key(recipe: Recipe) -> str:
    """Returns the name of a module's export. It has one for each set of parameters and input."""
    params = {name: value for name, value in recipe.params if name != SWAP}
    return digest([recipe.block, params, recipe.input])


class Definitions:
    """The blocks that a space defines: lists of steps by name, and exported torch modules."""

    def __init__(self, spec: Spec, exporter: Exporter | None) -> None:
        own = spec.get("blocks", {}) | spec.get("exports", {})
        self._steps = {name: json.dumps(steps) for name, steps in own.items()}
        self._exporter = exporter
        self.has_modules = "exports" in spec

    def recipe(self, block: str, params: dict[str, Any], shape: Shape) -> Recipe:
        """Returns the recipe of a block. That of a user's own block includes its steps."""
        steps = self._steps.get(block)
        if steps is None and self.has_modules and block not in RESERVED_BLOCK_TYPES:
            steps = self._exported_steps(Recipe.of(block, params, shape))
        return Recipe.of(block, params | {DEFINITION: steps} if steps else params, shape)

    def _exported_steps(self, recipe: Recipe) -> str:
        """Returns the steps of a torch module's block, from the exporter or as stored."""
        if self._exporter:
            steps = self._exporter.steps_of(recipe)
        else:
            steps = self._steps.get(export_key(recipe))
        if steps is None:
            raise InputError(
                f"{recipe.block} was not exported for shape {recipe.input}; add this resolution "
                "to those in the space's file"
            )
        return steps
