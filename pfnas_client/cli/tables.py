"""Commands that read, fit and convert tables. None needs a device."""

from pathlib import Path
from typing import Annotated

import typer

from latency_tables.errors import InputError
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import open_table


def predict(
    table: o.TableName,
    archs: o.Archs = None,
    file: o.ArchFile = None,
    as_json: o.AsJson = False,
    server: o.Server = None,
) -> None:
    """Price archs from a table, with a 95% interval."""
    loaded = open_table(table, server)
    results = loaded.results(*o.read_archs(loaded.space, archs, file))
    out.emit_rows(results, ["latency_ms", "low_ms", "high_ms", "arch"], as_json)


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
    from latency_tables import get_space
    from latency_tables.fitting.from_measurements import fit_table
    from latency_tables.records import read_records

    out.check_outputs(output, report, file)
    family = get_space(space)
    records = read_records(file, family)
    source = {"file": file.name, "column": column}
    table = fit_table(
        family,
        records.nets,
        records.milliseconds(column, unit),
        o.read_resolutions(resolutions),
        source,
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
    from latency_tables import get_space
    from latency_tables.formats.peers import import_path

    out.check_outputs(output, None, path)
    out.deliver(
        import_path(get_space(space), path, o.read_resolutions(resolutions)), output, None, as_json
    )


def export(
    table: o.TableName,
    format: Annotated[
        str, typer.Option(help="json, csv, ofa (a folder), proxyless, nsganetv2 or picture.")
    ],
    output: o.Output,
    as_json: o.AsJson = False,
    server: o.Server = None,
) -> None:
    """Write a table in another format."""
    from latency_tables.disk import make_folder, write_whole
    from latency_tables.formats import export_files

    loaded, written = open_table(table, server), [output]
    if output.resolve() == Path(table).resolve():
        raise InputError(f"-o {output} would overwrite the table itself")
    if format.lower() == "picture":
        from latency_tables.report import write_report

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
