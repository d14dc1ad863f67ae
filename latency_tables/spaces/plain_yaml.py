"""The one way to read a YAML file that a user has written, such as a space or rules.

PyYAML follows YAML 1.1, in which `064` is 52, `1:30` is 90, `no` is false and `2027-02-30` is an
error. This loader reads scalars as YAML 1.2 does: anything that is not plainly a number, `true`,
`false` or `null` is text. It also refuses a key that is given twice, and aliases that would make a
short file stand for a huge document.
"""

import re
from typing import Any, NamedTuple

import yaml

from latency_tables.errors import InputError, excerpt

MAX_VALUES = 500_000
"""The most values in a description, counting each use of an alias as a copy."""
MAX_CHARS = 32 * 2**20
"""The most text in those values."""

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?[0-9]+|0x[0-9a-f]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}


def read_yaml(text: str) -> Any:
    """Returns the document in the text, or raises an InputError that says what is wrong."""
    try:
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    # An explicit tag on a value that does not suit it, as in `!!int many`, raises one of the rest.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"it is not valid YAML: {error}") from None


class _Extent(NamedTuple):
    """The size of a node once all its aliases are written out."""

    values: int
    chars: int


class _Loader(yaml.SafeLoader):
    """A safe loader that knows only the scalars in `_PLAIN_SCALARS`, and measures each node."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 - PyYAML keeps these on the class.

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Reads the next node, and checks it before anything is built from it."""
        is_alias = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            self._extents[node] = self._measure(node)
        elif node not in self._extents:
            raise InputError(f"line {node.start_mark.line + 1}: an anchor is used inside itself")
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        """Returns a node's size with its anchors expanded, and refuses one past the limits."""
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, len(node.value))
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _require_distinct_keys(node)
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        values = 1 + sum(extent.values for extent in extents)
        chars = sum(extent.chars for extent in extents)
        if values > MAX_VALUES or chars > MAX_CHARS:
            raise InputError(
                f"line {node.start_mark.line + 1}: a file holds at most {MAX_VALUES:,} values and "
                f"{MAX_CHARS // 2**20} MB of text, counting each use of an anchor"
            )
        return _Extent(values, chars)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Reads an integer, in which a leading zero does not mean octal."""
        return int(node.value, 16 if node.value.lower().startswith("0x") else 10)


def _require_distinct_keys(mapping: yaml.MappingNode) -> None:
    """Refuses a repeated key, of which PyYAML would keep the last and say nothing."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                name = key.value if key.value.isidentifier() else excerpt(key.value)
                raise InputError(f"line {key.start_mark.line + 1}: {name} is given twice")
            seen.add(key.value)


for _kind, _pattern in _PLAIN_SCALARS.items():
    _Loader.add_implicit_resolver(
        _TAG + _kind, re.compile(rf"({_pattern})\Z", re.IGNORECASE), first=None
    )
_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)
