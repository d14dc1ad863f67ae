"""How an agent is told to measure. Only its own command line sets this, and never a server."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from device_agents.options import Option, option_fields
from latency_tables.base.identifiers import NAME
from latency_tables.errors import InputError
from latency_tables.protocol.target import Precision, Scalar


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that every runtime has, and the values given for one runtime's own."""

    name: str = "local"
    """The device's name in a lab."""
    runtime: Annotated[str, Option("What runs the models.")] = "onnxruntime"
    threads: Annotated[int, Option("How many threads compute.", bounds=(1, 1024))] = 1
    batch: Annotated[int, Option("A latency is for the whole batch.", bounds=(1, 4096))] = 1
    precision: Annotated[Precision, Option("fp32, fp16 or int8.")] = "fp32"
    cores: Annotated[tuple[int, ...] | None, Option("Pin to these cores, as in 2,3 or 4-7.")] = None
    timeout: Annotated[
        float, Option("Seconds that one visit may take.", bounds=(0.001, 86_400))
    ] = 120
    runtime_options: dict[str, Scalar] = field(default_factory=dict)
    """The runtime's own options, such as its provider. The runtime checks them."""

    def __post_init__(self) -> None:
        if not re.fullmatch(NAME, self.name):
            raise InputError(
                f"--name {self.name}: a name has up to 64 letters, digits, `.`, `_` or `-`, "
                "and starts with a letter or digit"
            )
        if self.cores is not None and min(self.cores, default=-1) < 0:
            raise InputError("--cores needs at least one core, and cores are numbered from 0")

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """Returns the settings for a flat set of options, in which None means "not given"."""
        rest = {name: value for name, value in given.items() if value is not None}
        device_name = rest.pop("name", cls.name)
        common = {
            name: declared.checked(rest.pop(name))
            for name, declared in option_fields(cls).items()
            if name in rest
        }
        return cls(name=device_name, runtime_options=rest, **common)
