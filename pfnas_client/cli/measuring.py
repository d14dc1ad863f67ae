"""Commands that spend device time."""

from typing import Annotated, Any

import typer

from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_device, open_table, settings_like


@o.with_settings
def build(
    space: o.SpaceName,
    output: o.Output,
    settings: dict[str, Any],
    resolutions: o.Resolutions = None,
    seconds: Annotated[
        float | None,
        typer.Option(help="Time to spend measuring. By default 52, or more on a slow device."),
    ] = None,
    report: o.Report = None,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Measure a device and write its validated table."""
    from latency_tables import get_space

    sized = get_space(space).at(o.read_resolutions(resolutions))
    out.check_outputs(output, report)
    try:
        with (
            open_device(server, device, settings) as (client, on),
            out.job_progress("Measuring") as show,
        ):
            table = client.build(
                sized.name, resolutions=sized.resolutions, seconds=seconds, progress=show, **on
            )
    except KeyboardInterrupt:
        out.say("Stopped. The same command takes the build up again.")
        raise
    out.deliver(table, output, report, as_json)


@o.with_settings
def bench(
    space: o.SpaceName,
    settings: dict[str, Any],
    archs: o.Archs = None,
    file: o.ArchFile = None,
    visits: Annotated[int, typer.Option(help="Separate loads and timings of each arch.")] = 9,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Measure whole nets now. Exits with 1 if any failed."""
    from latency_tables import get_space

    family = get_space(space)
    texts = family.texts(o.read_archs(family, archs, file)[0])
    with (
        open_device(server, device, settings) as (client, on),
        out.job_progress("Measuring") as show,
    ):
        results = client.benchmark(
            family.name, texts, visits=visits, fresh=True, progress=show, **on
        )
    out.emit_rows(results, ["latency_ms", "low_ms", "high_ms", "arch"], as_json)
    failures = [result for result in results if "error" in result]
    for result in failures:
        out.say(f"latlab: {result['arch']} failed: {result['error']}")
    raise typer.Exit(1 if failures else 0)


@o.with_settings
def check(
    table: o.TableName,
    settings: dict[str, Any],
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="Mean error allowed, in percent. By default, the table's interval."
        ),
    ] = None,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Test whether a table is still right. Exits with 1 if not.

    It measures a few nets, with the table's own settings unless told otherwise.
    """
    from latency_tables import checking

    loaded = open_table(table, server)
    if server and not device and loaded.target and loaded.target["device"] != "local":
        device = loaded.target["device"]
    settings, nets = (
        settings_like(loaded.target, settings, bool(server)),
        checking.nets_to_check(loaded),
    )
    jobs: list[dict[str, Any]] = []
    with (
        open_device(server, device, settings) as (client, on),
        out.job_progress("Measuring") as show,
    ):

        def watch(job: dict[str, Any]) -> None:
            jobs.append(job)
            show(job)

        results = client.benchmark(
            loaded.space.name, nets, visits=checking.VISITS, fresh=True, progress=watch, **on
        )
        known = {
            i: t
            for d in client.devices()
            for i, t in [(d["target_id"], d["target"]), *d["other_targets"].items()]
        }
    now, then = known[jobs[0]["target"]] if jobs else {}, loaded.target or {}
    changed = {
        key: [then[key], now[key]]
        for key in then
        if key != "device" and now.get(key, then[key]) != then[key]
    }
    for key, (old, new) in changed.items():
        out.say(f"This is not the table's target: {key} is {new}, and was {old}.")
    found = checking.judge(loaded, results, tolerance) | {"changed": changed}
    text = (
        f"{table} {'holds' if found['holds'] else 'does not hold'}: mean error "
        f"{found['mean_percent']:.1f}% on {len(nets)} nets, "
        f"with {found['tolerance_percent']:g}% allowed.\n"
        f"Nets take {found['shift_percent']:+.1f}% against the table; without that shift it is "
        f"{found['mean_percent_without_shift']:.1f}%."
    )
    out.emit(found, as_json, text)
    raise typer.Exit(0 if found["holds"] else 1)
