"""Reads functional constraints from a file: which ops are forbidden, and what replaces them."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from latency_tables.base.disk import read_text
from latency_tables.errors import InputError
from latency_tables.spaces.plain_yaml import read_yaml

_MAX_FILE_BYTES = 2**20


class _RulesFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    forbid: list[str] | str | None = None
    replace: dict[str, str] | None = None


def read_rules(path: Path) -> list[str]:
    """Returns the file's rules as they are written in a space's name: `OLD=NEW` and `no-OP`."""
    text = read_text(path, _MAX_FILE_BYTES)
    try:
        document = read_yaml(text)
        if isinstance(document, dict):
            document = {str(key).lower(): value or None for key, value in document.items()}
        rules = _RulesFile.model_validate(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError:
        raise InputError(
            f"{path} should hold `forbid: [OP, ...]` and `replace: {{OLD: NEW, ...}}`"
        ) from None
    forbidden = [rules.forbid] if isinstance(rules.forbid, str) else rules.forbid or []
    replacements = [f"{old}={new}" for old, new in (rules.replace or {}).items()]
    return [*replacements, *(f"no-{name}" for name in forbidden)]
