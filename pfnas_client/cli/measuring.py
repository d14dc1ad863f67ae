"""Commands that measure nets and models now."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import (
    open_device,
    open_space,
    open_table,
    settings_for,
    settings_like,
)

if TYPE_CHECKING:
    from latency_tables.tables.file import AnyTable
    from pfnas_client.client import Client


@o.with_settings
def bench(
    subject: Annotated[
        str, typer.Argument(metavar="SPACE|MODEL", help="A space, or an .onnx or .tflite file.")
    ],
    settings: dict[str, Any],
    more: o.Archs = None,
    file: o.ArchFile = None,
    shape: o.Shape = None,
    per_op: o.PerOp = False,
    visits: Annotated[int, typer.Option(help="Separate loads and timings of each.")] = 9,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Measure archs of a space, or model files. Exits with 1 if any failed."""
    from latency_tables.models.graph import read_shapes

    how: dict[str, Any] = {"visits": visits, "fresh": True, "per_op": per_op}
    if models := o.read_models([subject, *(more or [])], file, shape):
        how["shapes"], settings = (
            read_shapes(shape or []),
            settings_for(models, settings, bool(server)),
        )
    else:
        family = open_space(subject, server)
        texts = family.texts(o.read_archs(family, more, file)[0])
    with (
        open_device(server, device, settings) as (client, on),
        out.job_progress("Measuring") as show,
    ):
        how |= on | {"progress": show}
        if models:
            results = out.each_model(models, lambda path: client.benchmark_model(path, **how))
        else:
            results = client.benchmark(family, texts, **how)
    out.emit_latencies(results, per_op, as_json)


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
    from latency_tables.building import checking

    loaded = open_table(table, server)
    if server and not device and loaded.target and loaded.target["device"] != "local":
        device = loaded.target["device"]
    settings = settings_like(loaded.target, settings, bool(server))
    with (
        open_device(server, device, settings) as (client, on),
        out.job_progress("Measuring") as show,
    ):
        predicted, results = _measure_again(loaded, client, on | {"progress": show})
        known = {
            i: t
            for d in client.devices()
            for i, t in [(d["target_id"], d["target"]), *d["other_targets"].items()]
        }
    now, then = known[results[0]["target"]], loaded.target or {}
    changed = {
        key: [then[key], now[key]]
        for key in then
        if key not in ("device", "abilities") and now.get(key, then[key]) != then[key]
    }
    for key, (old, new) in changed.items():
        out.say(f"This is not the table's target: {key} is {new}, and was {old}.")
    found = checking.judge(predicted, results, tolerance) | {"changed": changed}
    text = (
        f"{table} {'holds' if found['holds'] else 'does not hold'}: mean error "
        f"{found['mean_percent']:.1f}% on {len(results)} nets, "
        f"with {found['tolerance_percent']:g}% allowed.\n"
        f"Nets take {found['shift_percent']:+.1f}% against the table; without that shift it is "
        f"{found['mean_percent_without_shift']:.1f}%."
    )
    out.emit(found, as_json, text)
    raise typer.Exit(0 if found["holds"] else 1)


def _measure_again(
    table: "AnyTable", client: "Client", how: dict[str, Any]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """What the table says of a few nets, and what they take now."""
    from latency_tables import Table
    from latency_tables.building import checking

    how |= {"visits": checking.VISITS, "fresh": True}
    if isinstance(table, Table):
        nets = checking.nets_to_check(table)
        return table.results(nets), client.benchmark(table.space, nets, **how)
    pairs = [
        (predicted, client.benchmark_model(content, **how))
        for predicted, content in checking.models_to_check(table)
    ]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
