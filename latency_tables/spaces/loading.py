"""A space by whatever a user has: a built-in name, a description, or a file of their own."""

import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from latency_tables.base.disk import read_text
from latency_tables.errors import InputError
from latency_tables.spaces.builtin_spaces import builtin_space, plain_name
from latency_tables.spaces.space import Space
from latency_tables.spaces.variants import changed

MAX_SPACE_BYTES = 2**20

SpaceLike: TypeAlias = Space | str | PathLike[str] | Mapping[str, Any]

_FILE = re.compile(r"(?i)(.*?\.(ya?ml|py|json))(?:\+([^/\\]*))?")


def is_space_file(text: str) -> bool:
    """A .json file is a table, which holds its space."""
    return bool(_FILE.fullmatch(text))


def get_space(source: SpaceLike) -> Space:
    """Rules may follow a name or a path, after a `+`. A .py file is run, for its `SPACE`."""
    if isinstance(source, Space):
        return source
    if isinstance(source, Mapping):
        return _described(source, "custom")
    if not (found := _FILE.fullmatch(fspath(source))):
        return builtin_space(fspath(source))
    path, rules = Path(found[1]).expanduser(), plain_name(found[3] or "")
    return changed(_read(path), rules.split("+") if rules else [])


def _described(description: Any, name: str) -> Space:
    from latency_tables.spaces.describing import described_space

    return described_space(description, name)


def _read(path: Path) -> Space:
    suffix = path.suffix.lower()
    if suffix == ".json":
        from latency_tables.tables.block_table import Table
        from latency_tables.tables.file import load_table

        if not isinstance(table := load_table(path), Table):
            raise InputError(f"{path} is a kernel table, which has no space of its own")
        return table.space
    text = read_text(path, MAX_SPACE_BYTES)
    try:
        with redirect_stdout(sys.stderr):  # what the user's code prints is no result of ours
            description = _run(path) if suffix == ".py" else _yaml(text)
            name = re.sub(r"[^a-z0-9._]+", "-", path.stem.lower()).strip("-._") or "custom"
            return description if isinstance(description, Space) else _described(description, name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node, seen = super().compose_mapping_node(anchor), set()
            for key, _ in node.value:  # PyYAML would keep the last, and say nothing
                if isinstance(key.value, str) and key.value in seen:
                    raise InputError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value if isinstance(key.value, str) else "")
            return node

    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML: {error}") from None


def _run(path: Path) -> Any:
    import runpy
    import traceback

    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    try:
        return runpy.run_path(str(path)).get("SPACE") or _no_space()
    except InputError:
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        raise InputError(f"{f'line {lines[-1]}: ' if lines else ''}{error!r}") from error


def _no_space() -> NoReturn:
    raise InputError("it sets no variable SPACE")
