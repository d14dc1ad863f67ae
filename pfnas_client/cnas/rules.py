"""Functional constraints from a file: which ops are forbidden, and what replaces them."""

from pathlib import Path

import yaml

from latency_tables.base.disk import read_text
from latency_tables.errors import InputError


def read_rules(path: Path) -> list[str]:
    """As the parts of a space's name."""
    form = f"{path} should hold `forbid: [OP, ...]` and `replace: {{OLD: NEW, ...}}`"
    try:
        given = {
            str(key).lower(): value for key, value in yaml.safe_load(read_text(path, 2**20)).items()
        }
        forbidden, replaced = given.pop("forbid", None) or [], given.pop("replace", None) or {}
        names = [forbidden] if isinstance(forbidden, str) else list(forbidden)
        if given or not all(
            isinstance(name, str) for name in [*names, *replaced, *replaced.values()]
        ):
            raise InputError(form)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    except (AttributeError, TypeError, RecursionError):
        raise InputError(form) from None
    return [*(f"{old}={new}" for old, new in replaced.items()), *(f"no-{name}" for name in names)]
