"""Commands that read, fit and convert tables. None needs a device."""

from pathlib import Path
from typing import Annotated

import typer

from latency_tables.errors import InputError
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import device_table, for_archs, open_space, open_table


def predict(
    table: o.TableName,
    archs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARCH|MODEL]...", help="Archs or, for a kernel table, model files."
        ),
    ] = None,
    file: o.ArchFile = None,
    space: o.ForSpace = None,
    shape: o.Shape = None,
    per_op: o.PerOp = False,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Use its table: TABLE is then a space, or ops."),
    ] = None,
) -> None:
    """Price archs or model files, with a 95% interval. Exits with 1 if a model has no price."""
    from latency_tables.models.graph import read_shapes

    loaded = device_table(server, device, table) if device else open_table(table, server)
    if models := o.read_models(archs or [], file, shape):
        shapes = read_shapes(shape or [])
        results = out.each_model(models, lambda path: loaded.predict_model(path, shapes).result())
    else:
        family = open_space(space, server) if space else for_archs(loaded, None).space
        nets, places = o.read_archs(family, archs, file)
        priced = loaded.on(family.at(set(nets[:, -1].tolist())))
        results = [prediction.result() for prediction in priced.predict_archs(nets, places=places)]
        for result in results if per_op else ():
            result["blocks"] = priced.breakdown(result["arch"])
    out.emit_latencies(results, per_op, as_json)


def fit(
    space: o.SpaceName,
    file: Annotated[Path, typer.Argument(help="Archs and latencies: CSV, JSON or JSON Lines.")],
    column: Annotated[str, typer.Option(metavar="NAME", help="The column of latencies.")],
    output: o.Output,
    unit: Annotated[str, typer.Option(help="Of that column: s, ms, us or ns.")] = "ms",
    resolutions: o.Resolutions = None,
    report: o.Report = None,
    as_json: o.AsJson = False,
) -> None:
    """Make a table from your own measurements of 10 or more nets.

    It covers the resolutions in the file, unless --resolutions says otherwise.
    """
    from latency_tables.exchange.records import read_records
    from latency_tables.fitting.from_measurements import fit_table

    out.check_outputs(output, report, file)
    family = open_space(space)
    records = read_records(file, family)
    table = fit_table(
        family,
        records.nets,
        records.milliseconds(column, unit),
        o.read_resolutions(resolutions),
        file=file.name,
        column=column,
    )
    out.deliver(table, output, report, as_json)


def import_(
    space: o.SpaceName,
    path: Annotated[Path, typer.Argument(help="A YAML table, or a folder of them.")],
    output: o.Output,
    resolutions: o.Resolutions = None,
    as_json: o.AsJson = False,
) -> None:
    """Read a table in the ofa, proxyless or nsganetv2 format."""
    from latency_tables.exchange.peers import import_path

    out.check_outputs(output, None, path)
    out.deliver(
        import_path(open_space(space), path, o.read_resolutions(resolutions)), output, None, as_json
    )


def export(
    table: o.TableName,
    format: Annotated[
        str, typer.Option(help="json, csv, ofa (a folder), proxyless, nsganetv2 or picture.")
    ],
    output: o.Output,
    space: o.ForSpace = None,
    resolutions: o.Resolutions = None,
    as_json: o.AsJson = False,
    server: o.Server = None,
) -> None:
    """Write a table in another format."""
    from latency_tables.base.disk import write_whole
    from latency_tables.base.outputs import make_folder
    from latency_tables.exchange.formats import export_files

    loaded, written = open_table(table, server), [output]
    if space:
        loaded = loaded.on(open_space(space, server).at(o.read_resolutions(resolutions)))
    elif resolutions:
        raise InputError("--resolutions goes with a kernel table and --space")
    if output.resolve() == Path(table).resolve():
        raise InputError(f"-o {output} would overwrite the table itself")
    if format.lower() == "picture":
        from latency_tables.exchange.report import write_report

        write_report(loaded, output)
    else:
        files = export_files(loaded, format)
        if format.lower() == "ofa" or output.is_dir():
            make_folder(output)
            written = [output / name for name in files]
            if stale := sorted(set(output.glob("*_lookup_table.yaml")) - set(written)):
                raise InputError(
                    f"{stale[0]} is of another table, and would mix in; choose another -o"
                )
        for path, content in zip(written, files.values(), strict=True):
            write_whole(path, content)
    out.emit({"files": list(map(str, written))}, as_json, "\n".join(f"Wrote {p}" for p in written))
