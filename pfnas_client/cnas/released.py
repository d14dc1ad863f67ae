"""Tells whether an `evaluations.json` of the first release is of a given search.

Such a file describes its search only by one hash, so the hash is worked out again in the old way.
"""

import inspect
from importlib import import_module
from pathlib import Path

from latency_tables.base.identifiers import digest
from latency_tables.spaces.released import upgrade_spec
from latency_tables.spaces.slots import REPEAT_CHOSEN_STRIDE
from latency_tables.spaces.space import Space
from pfnas_client.cnas.limits import Limits
from pfnas_client.results_folder import file_sha256
from pfnas_client.search.sources import AccuracySource, SourceOptions, source_kind


def released_key(
    limits: Limits, source: AccuracySource, options: SourceOptions, method: str, seed: int
) -> str | None:
    """Returns the hash that the release gave this search.

    It is None if the release read the space's description as other networks, which its scores
    would then be of.
    """
    space = limits.space
    layers = [
        {name: value for name, value in layer.items() if name != REPEAT_CHOSEN_STRIDE}
        for layer in space.spec["layers"]
    ]
    released_spec = space.spec | {"layers": layers}
    if Space(upgrade_spec(released_spec)) != space:
        return None
    figures = [(each.name, str(each.limit), each.weight) for each in limits.constraints]
    source_options = [options.column, options.data, options.train_steps]
    described = [_describe(source), source_options, method, seed]
    return digest([Space(released_spec).key, space.resolutions, figures, *described])


def _describe(source: AccuracySource) -> str:
    """Returns a file's hash, a function's own text, or else the source as the user wrote it."""
    kind = source_kind(source)
    if kind == "file":
        return file_sha256(Path(str(source)))
    if kind == "function":
        module, _, name = str(source).partition(":")
        source = getattr(import_module(module.removesuffix(".py")), name)
    if not callable(source):
        return str(source)
    try:
        return inspect.getsource(source)
    except (OSError, TypeError):
        return str(getattr(source, "__qualname__", source))
