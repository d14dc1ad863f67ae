"""Says which extra to install, in the place of an ImportError."""

from importlib.util import find_spec

from latency_tables.errors import InputError


def require(package: str, who: str) -> None:
    """Each such package has an extra of the same name."""
    if find_spec(package) is None:
        raise InputError(f"{who} needs latlab's {package!r} extra: pip install '.[{package}]'")
