"""Hashes the code and the values that a user's accuracy function depends on.

Only the user's own code is followed. Python, installed libraries and latlab are left out.
"""

import ast
import dis
import functools
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pfnas_client.results_folder import file_sha256

_LATLAB_PACKAGES = ("device_agents", "latency_tables", "pfnas_client", "profiler_server")
_FOREIGN_FOLDERS = [
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    *(str(Path(__file__).parents[2] / package) for package in _LATLAB_PACKAGES),
    *("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share"),
]
_FOREIGN_PREFIXES = ("<frozen ", *(folder + os.sep for folder in _FOREIGN_FOLDERS))
_PLAIN_TYPES = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    PurePath,
    Enum,
    np.generic,
)
_MAX_DEPTH = 40  # This keeps a long chain of objects from overflowing the stack.


def is_users_file(path: str | Path) -> bool:
    """Says whether a path lies outside the system, Python, its libraries and latlab."""
    return not str(path).startswith(_FOREIGN_PREFIXES)


def module_hashes(name: str, file: Path) -> dict[str, str]:
    """Returns a hash for a module, and for each of the user's modules that it can import.

    It reads the source, so it also finds imports inside functions. Comments do not count.
    """
    hashes: dict[str, str] = {}
    unread = [(name, file)]
    while unread:
        name, file = unread.pop()
        label = f"the module {name}"
        if label in hashes:
            continue
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):  # It may be compiled.
            hashes[label] = file_sha256(file)
            continue
        hashes[label] = _sha256(ast.unparse(tree))
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        for imported in [package, *_imported_names(tree, package)]:
            unread += _users_modules(imported)
    return hashes


def callable_hashes(function: object) -> dict[str, str]:
    """Returns a hash for a callable, and for each of the user's names that it can reach.

    A callable often lives in the script that runs the search, and most edits to that script
    change no score. So this follows the objects themselves, and not their source files.
    """
    walk = _Walk()
    walk.record("the accuracy function", function)
    return walk.hashes


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """Yields the full name of everything that the code imports and that might be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                parent = resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            yield parent
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _users_modules(name: str) -> list[tuple[str, Path]]:
    """Returns the name and the file of the user's module of that name, or else an empty list."""
    if not name:
        return []
    stems = [Path(folder, *name.split(".")) for folder in sys.path]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py"))]
    loaded = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    found = Path(loaded) if loaded else next(filter(Path.is_file, files), None)
    return [(name, found)] if found and is_users_file(found) else []


def _sha256(content: str | bytes) -> str:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()


class _Walk:
    """Follows a callable's references. Each variable on the way gets a hash of its own."""

    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}
        self._ancestors: list[int] = []
        self._described: dict[int, tuple[object, str]] = {}

    def record(self, label: str, value: object) -> None:
        """Adds the hash of a value. A label that is taken gets a prime."""
        while label in self.hashes:
            label += "'"
        self.hashes[label] = ""  # The values inside this one must not take its label.
        self.hashes[label] = _sha256(self._describe(value))

    def _describe(self, value: Any) -> str:
        """Returns a text that changes with the value, and that holds no memory address."""
        if isinstance(value, _PLAIN_TYPES):
            return repr(value)
        if id(value) in self._ancestors or len(self._ancestors) > _MAX_DEPTH:
            return "..."
        if id(value) not in self._described:
            self._ancestors.append(id(value))
            # The value is kept, so that no later object is given its id.
            self._described[id(value)] = value, _sha256(self._describe_content(value))
            self._ancestors.pop()
        return self._described[id(value)][1]

    def _describe_content(self, value: Any) -> str:
        if isinstance(value, dict):
            return self._describe(list(value.items()))
        if isinstance(value, list | tuple):
            return repr(list(map(self._describe, value)))
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self._describe, value)))
        if isinstance(value, CodeType):
            return self._describe([value.co_code, value.co_consts, value.co_names])
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, MethodType):
            return self._describe([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            for name, argument in [*enumerate(value.args), *value.keywords.items()]:
                self.record(f"the argument {name} of a partial", argument)
            return self._describe(value.func)
        if isinstance(value, ModuleType):
            self._record_modules(value.__name__)
            return value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        return self._describe_instance(value)

    def _describe_function(self, function: FunctionType) -> str:
        code = function.__code__
        if not is_users_file(code.co_filename):
            # A library's decorator may have the user's function inside.
            return self._describe([code.co_qualname, getattr(function, "__wrapped__", None)])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self.record(f"the variable {name}", cell.cell_contents)
            except ValueError:  # The variable has not been assigned yet.
                continue
        for operation, name in dict.fromkeys(_names_used(code)):
            if operation == "IMPORT_NAME":
                self._record_modules(name)
            elif name in function.__globals__:
                self.record(f"the variable {name}", function.__globals__[name])
        return self._describe([code, function.__defaults__, function.__kwdefaults__])

    def _describe_class(self, kind: type) -> str:
        if not _is_users_class(kind):
            return kind.__qualname__
        members = {
            name: member.fget if isinstance(member, property) else member
            for name, member in vars(kind).items()
            if name == "__call__" or not name.startswith(("__", "_abc"))
        }
        return self._describe([members, kind.__bases__])

    def _describe_instance(self, value: Any) -> str:
        kind = type(value)
        if hasattr(kind, "__array__"):
            return self._describe_array(value)
        attributes = getattr(value, "__dict__", {})
        if "__wrapped__" in attributes or isinstance(value, staticmethod | classmethod):
            return self._describe(value.__wrapped__)
        if _is_users_class(kind) or kind.__name__ in ("Namespace", "SimpleNamespace"):
            for name, attribute in attributes.items():
                self.record(f"the attribute {kind.__name__}.{name}", attribute)
        elif hasattr(kind, "named_parameters"):  # It is one of torch's own modules.
            return self._describe(value.state_dict())
        return self._describe(kind)

    def _describe_array(self, value: Any) -> str:
        """Describes a NumPy array, a torch tensor, or anything else that converts to an array."""
        try:
            array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            return type(value).__qualname__
        if array.dtype.hasobject:
            return self._describe(array.tolist())
        return f"{array.shape} {array.dtype} {_sha256(array.tobytes())}"

    def _record_modules(self, name: str) -> None:
        for module in _users_modules(name):
            self.hashes |= module_hashes(*module)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return is_users_file(file) if file else kind.__module__ == "__main__"


def _names_used(code: CodeType) -> Iterator[tuple[str, str]]:
    """Yields the operation and the name of each global read and import, in nested code too."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"):
            yield instruction.opname, instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)
