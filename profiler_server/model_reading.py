"""Checks an uploaded model. This runs in the sandbox, and imports little so that it starts soon."""

from pathlib import Path
from typing import NamedTuple

from latency_tables.base.disk import mapped
from latency_tables.errors import InputError
from latency_tables.models.loading import MAX_MODEL_BYTES, checked_inputs
from profiler_server.sandbox import CallLimits

MAX_SECONDS = 60.0
MAX_MEMORY_BYTES = 2**30
_MEMORY_PER_FILE_BYTE = 3
_MAX_INPUTS_CHARS = 100_000


class ModelHeader(NamedTuple):
    """A model's format, and the dimensions of its inputs. An open dimension is text."""

    format: str
    inputs: dict[str, list[int | str] | None]


def limits_for_models(sizes: list[int]) -> CallLimits:
    """Returns the limits for reading model files of these sizes, one after another."""
    memory_bytes = MAX_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * max(sizes)
    return CallLimits(MAX_SECONDS * len(sizes), memory_bytes)


def read_header(file: Path) -> ModelHeader:
    """Returns a file's header, or raises an InputError unless the file is one whole model."""
    model_format, declared = checked_inputs(mapped(file, MAX_MODEL_BYTES))
    inputs = {name: None if dims is None else list(dims) for name, dims in declared.items()}
    if len(str(inputs)) > _MAX_INPUTS_CHARS:
        raise InputError(f"its inputs' names and shapes have over {_MAX_INPUTS_CHARS:,} characters")
    return ModelHeader(model_format, inputs)
