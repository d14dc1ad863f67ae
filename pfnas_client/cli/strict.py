"""Makes every command refuse a command line of which it would have to drop a part."""

import copy
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from latency_tables.errors import InputError, excerpt

_TYPED_ORDER = "latlab.typed_order"


class StrictCommand(TyperCommand):
    """A command that refuses an option with two different values, or with an empty one.

    An ordinary command would keep the last of two values. An empty value usually comes from a
    shell variable that is not set, and would be taken for an option that was not given.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Checks the options' values as they were typed, and then parses them as usual."""
        options = [param for param in self.params if isinstance(param, TyperOption)]
        values_by_name = self._all_values(ctx, options, args)
        for option in options:
            values = list(dict.fromkeys(values_by_name.get(option.name or "", [])))
            flag = option.opts[0]
            if len(values) > 1 and not option.multiple:
                raise InputError(
                    f"{flag} was given twice, as {excerpt(values[0])} and {excerpt(values[1])}; "
                    f"`{ctx.command_path}` takes one, so run it once for each"
                )
            # An empty --server is the way to set LATLAB_SERVER aside for one command.
            if "" in values and flag != "--server":
                raise InputError(f"{flag} was given an empty value")
        return super().parse_args(ctx, args)

    def _all_values(self, ctx: Any, options: list[TyperOption], args: list[str]) -> dict[str, Any]:
        """Returns every value of each option by its name, by parsing as if all were lists."""
        lenient = copy.copy(self)
        lenient.params = []
        for option in options:
            as_list = copy.copy(option)
            as_list.multiple = True
            lenient.params.append(as_list)
        values_by_name, _, in_order = lenient.make_parser(ctx).parse_args(list(args))
        ctx.meta[_TYPED_ORDER] = [option.name for option in in_order]
        return values_by_name


def typed_order(context: typer.Context, *names: str) -> list[str]:
    """Returns the name of one of these options for each time that it was typed, in that order."""
    return [name for name in context.meta[_TYPED_ORDER] if name in names]


def make_strict(app: typer.Typer) -> None:
    """Turns every command of an application, and of the groups in it, into a `StrictCommand`."""
    for command in app.registered_commands:
        command.cls = StrictCommand
    for group in app.registered_groups:
        if group.typer_instance:
            make_strict(group.typer_instance)
