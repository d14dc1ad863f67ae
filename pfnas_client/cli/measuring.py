"""Commands that measure nets and models now."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_device, open_space, open_table
from pfnas_client.cli.target_options import settings_for, settings_like

if TYPE_CHECKING:
    from latency_tables.tables.interface import LatencyTable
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
    import numpy as np

    from latency_tables.base.typed_json import from_json, to_json
    from latency_tables.building import checking
    from latency_tables.errors import MeasurementError
    from latency_tables.protocol.target import Target

    loaded = open_table(table, server)
    if server and not device and loaded.target and loaded.target.device != "local":
        device = loaded.target.device
    settings = settings_like(loaded.target, settings, bool(server))
    with (
        open_device(server, device, settings) as (client, on),
        out.job_progress("Measuring") as show,
    ):
        nets = loaded.nets_to_check()
        results = _measure_again(nets, loaded, client, on | {"progress": show})
        known = {
            i: t
            for d in client.devices()
            for i, t in [(d["target_id"], d["target"]), *d["other_targets"].items()]
        }
    for net, result in zip(nets, results, strict=True):
        if result.get("error"):
            raise MeasurementError(f"{net.label} could not be measured: {result['error']}")
    now = from_json(Target, known[results[0]["target"]])
    measured_ms = np.array([result["latency_ms"] for result in results])
    found = to_json(checking.check_table(loaded, nets, measured_ms, now, tolerance))
    for problem in found["problems"]:
        out.say(problem)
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
    nets: list[Any], table: "LatencyTable", client: "Client", how: dict[str, Any]
) -> list[dict[str, Any]]:
    from latency_tables.building import checking

    how |= {"visits": checking.VISITS, "fresh": True}
    if table.own_space:
        return client.benchmark(table.own_space, [net.label for net in nets], **how)
    return [client.benchmark_model(net.model, **how) for net in nets]
