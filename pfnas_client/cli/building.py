"""The `build` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from latency_tables.errors import InputError
from latency_tables.kernels import OPS
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_device, open_space
from pfnas_client.cli.target_options import settings_for, settings_like


@o.with_settings
def build(
    space: Annotated[
        str,
        typer.Argument(help="A name from `latlab spaces`, your own file, or `ops` for any model."),
    ],
    settings: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to write it.")
    ] = None,
    resolutions: o.Resolutions = None,
    seconds: Annotated[
        float | None,
        typer.Option(help="Time to measure: by default 52, more on a slow device, 300 for ops."),
    ] = None,
    cover: Annotated[
        list[Path] | None,
        typer.Option(metavar="MODEL", help="For ops: add what this model needs to the table."),
    ] = None,
    shape: o.Shape = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Borrow nothing from earlier measurements.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the rows and the time, and measure nothing.")
    ] = False,
    report: o.Report = None,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Measure a device and write its validated table."""
    from latency_tables.models.graph import read_shapes

    order: dict[str, Any] = {"resolutions": o.read_resolutions(resolutions), "seconds": seconds}
    order |= {"cover": cover or [], "shapes": read_shapes(shape or []), "fresh": fresh}
    if (cover and space.lower() != OPS) or (shape and not cover):
        raise InputError("--cover is for `latlab build ops`, and --shape for its models")
    family: Any = OPS if space.lower() == OPS else open_space(space, server)
    if output:
        out.check_outputs(output, report, Path(space), *cover or [])
    elif not dry_run:
        raise InputError("give -o, the file to write the table to")
    if cover and output and output.is_file() and not fresh:
        from latency_tables import load_table

        order["extends"] = base = load_table(output)
        settings = settings_like(base.target, settings, bool(server))
    elif cover:
        settings = settings_for(cover, settings, bool(server), timing_them=False)
    try:
        with open_device(server, device, settings) as (client, on):
            if dry_run:
                return _show_plan(client.plan(family, **order, **on), as_json)
            with out.job_progress("Measuring") as show:
                table = client.build(family, progress=show, **order, **on)
    except KeyboardInterrupt:
        out.say("Stopped. The same command takes the build up again.")
        raise
    assert output
    return out.deliver(table, output, report, as_json)


def _show_plan(plan: dict[str, Any], as_json: bool) -> None:
    rows, new = plan["rows"], sum(row["new"] for row in plan["rows"])
    lines = [f"{'new  ' if row['new'] else 'known'}  {row['row']}" for row in rows]
    if plan["space"] != OPS:
        work = f"{len(rows)} blocks of {plan['space']}, of which {new} are to be timed"
    elif plan["extends"]:
        work = f"Table {plan['extends']} lacks {new} kinds of kernel"
    else:
        work = "A new kernel table, from random nets"
    out.emit(
        plan, as_json, "\n".join([*lines, f"{work}: about {plan['seconds']:.0f} s of measuring."])
    )
