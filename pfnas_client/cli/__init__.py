"""The `latlab` command. Each command imports what it needs when it runs, to start fast."""

import signal
import sys
from typing import Annotated

import typer

from latency_tables.errors import LatlabError
from pfnas_client.cli import (
    archs,
    building,
    constrained,
    lab,
    measuring,
    searching,
    tables,
    training,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    building.build, tables.predict, measuring.bench, measuring.check, tables.fit, tables.import_,
    tables.export, archs.model, archs.count, archs.sample, lab.serve, lab.agent, lab.upload,
    lab.devices, archs.spaces, lab.tables, training.train,
):  # fmt: skip
    app.command(_command.__name__.rstrip("_"))(_command)
searching.search.command()(constrained.cnas)
app.add_typer(searching.search, name="search")
app.add_typer(lab.token, name="token")


def _version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"latlab {metadata.version('latlab')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version.")
    ] = False,
) -> None:
    """How long will this net take on that device?

    Start with: latlab build ofa-mbv3-w1.2 -o cpu.json
    """


def run(arguments: list[str]) -> int:
    """Runs one command, and returns 1 for a negative answer, 2 for an error, 130 if interrupted."""
    try:
        app(arguments, prog_name="latlab")
    except SystemExit as ending:
        return int(ending.code or 0)
    except LatlabError as error:
        print(f"latlab: {error}", file=sys.stderr)
        return 2
    return 0


def main() -> None:
    """Runs the command that this process was started with."""
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))
