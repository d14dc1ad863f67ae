"""How an option is declared: as a field of a dataclass, annotated with `Option`.

The command line and the checks of given values both derive from that one declaration:

    threads: Annotated[int, Option("How many threads compute.", bounds=(1, 1024))] = 1
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, get_args

from latency_tables.errors import InputError


@dataclass(frozen=True)
class Option:
    """Marks a field of a dataclass as an option that users can set."""

    help: str
    bounds: tuple[float, float] | None = None
    """The least and the greatest value that a number may have."""
    private: bool = False
    """Whether its value must stay on the agent, as a path or a command line must."""


@dataclass(frozen=True)
class OptionField:
    """An option, with the name, the type and the default of the field that declares it."""

    name: str
    value_type: Any
    default: Any
    option: Option

    def checked(self, value: Any) -> Any:
        """Returns the value as the declared type, or raises an InputError that names the option."""
        from pydantic import TypeAdapter, ValidationError

        try:
            converted = TypeAdapter(self.value_type).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{flag(self.name)} {value}: {error.errors()[0]['msg']}") from None
        if self.option.bounds:
            least, greatest = self.option.bounds
            if not least <= converted <= greatest:
                raise InputError(
                    f"{flag(self.name)} {value}: it must be from {least:g} to {greatest:g}"
                )
        return converted


def option_fields(declaring_class: type[Any]) -> dict[str, OptionField]:
    """Returns the options that a dataclass declares, by name."""
    found = {}
    for field in dataclasses.fields(declaring_class):
        match get_args(field.type):
            case (value_type, Option() as option):
                found[field.name] = OptionField(field.name, value_type, field.default, option)
    return found


def flag(name: str) -> str:
    """Returns an option's name as it is typed, such as `--cuda-graph`."""
    return "--" + name.replace("_", "-")
