"""The command `search cnas`."""

import re
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from latency_tables.errors import InputError, excerpt
from pfnas_client.cli import options
from pfnas_client.cli.connecting import device_table, open_space, open_table
from pfnas_client.cli.latencies import say_if_poor
from pfnas_client.cli.output import aligned, emit, progress_bar, reserve_stdout, say
from pfnas_client.cli.search_options import check_source_options, named_files, refuse_unused
from pfnas_client.cli.strict import typed_order
from pfnas_client.search import SOURCES

if TYPE_CHECKING:
    from latency_tables.spaces.space import Space
    from latency_tables.tables.interface import LatencyTable
    from pfnas_client.search.winners import Winner

Count = Annotated[str | None, typer.Option(metavar="N", help="As in 2200000, 2.2M or 300k.")]

_COUNT = re.compile(r"(?P<number>\d{1,15}(?:\.\d+)?(?:e\+?\d\d?)?)(?P<suffix>[kmg]?)")
_FACTOR_BY_SUFFIX = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def cnas(
    context: typer.Context,
    space: options.SpaceName,
    accuracy: Annotated[str, typer.Option(metavar="SOURCE", help=SOURCES)],
    output: options.Folder,
    max_params: Count = None,
    max_macs: Count = None,
    max_activations: Count = None,
    max_memory: Annotated[
        float | None, typer.Option(help="MB of fp32 activations alive at once.")
    ] = None,
    table: Annotated[
        list[str] | None, typer.Option(help="A table's file or id. Repeat it for several devices.")
    ] = None,
    device: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="As --table, with this device's table.")
    ] = None,
    max_latency: Annotated[
        list[float] | None,
        typer.Option(metavar="MS", help="One for each --table or --device, in the same order."),
    ] = None,
    rules: Annotated[
        Path | None,
        typer.Option(help="A YAML file of ops to forbid and replace. Or use SPACE+polynomial."),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(help="Of the figures in the cost, as in params=1,macs=0.025,activations=1."),
    ] = None,
    resolutions: options.Resolutions = None,
    evaluations: Annotated[int, typer.Option(help="How many nets to score.")] = 340,
    top: Annotated[int, typer.Option(min=1, help="How many nets to return.")] = 5,
    method: Annotated[
        str, typer.Option(help="feasible, or paper for the authors' settings.")
    ] = "feasible",
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Score nets on this Ray cluster.")
    ] = None,
    accuracy_column: options.AccuracyColumn = None,
    data: options.Data = None,
    train_steps: options.TrainSteps = 200,
    train_on: options.TrainOn = "cpu",
    seed: options.Seed = 0,
    force: options.Force = False,
    as_json: options.AsJson = False,
    server: options.Server = None,
) -> None:
    """Find the most accurate nets within hard limits.

    After an interruption, or with more --evaluations, the same command carries on.
    """
    from pfnas_client.cnas import folder as cnas_folder
    from pfnas_client.cnas.limits import Limits
    from pfnas_client.cnas.rounds import Search
    from pfnas_client.results_folder import ResultsFolder
    from pfnas_client.search.sources import SourceOptions

    reserve_stdout()
    source_options = SourceOptions(accuracy_column, data, train_steps, train_on)
    check_source_options(accuracy, source_options, has_triplets=False, has_cluster=bool(ray))
    table_names, devices, limits_ms = table or [], device or [], max_latency or []
    if space.lower().endswith(".json") and limits_ms and not (table_names or devices):
        table_names = [space]  # A table that stands for its space also gives the latencies.
    limits_ms = _tables_first(context, limits_ms, len(table_names) + len(devices))
    weight_of = _read_weights(weights)
    refuse_unused("--weights memory", "memory" in weight_of, max_memory is not None, "--max-memory")
    refuse_unused("--weights latency", "latency" in weight_of, bool(limits_ms), "--max-latency")

    pixels = options.read_resolutions(resolutions)
    searched = _open_with_rules(space, rules, server, next(iter(devices), None)).at(pixels)
    tables = [open_table(name, server) for name in table_names]
    tables += [device_table(server, name, searched) for name in devices]
    for opened in tables:
        say_if_poor(opened)
    limits = Limits(
        searched if pixels else _at_shared_resolutions(searched, tables),
        params=_read_count(max_params),
        macs=_read_count(max_macs),
        activations=_read_count(max_activations),
        memory_mb=max_memory,
        latency=zip(tables, limits_ms, strict=True),
        weights=weight_of,
    )

    folder = ResultsFolder(output, force=force, inputs=named_files(space, rules, *table_names))
    cnas_folder.require_replaceable(folder, top)  # Opening the source may take a while.
    search = Search(limits, accuracy, evaluations, method, seed, source_options, ray)
    cnas_folder.open_folder(folder, search, top)
    if search.history.evaluations:
        say(f"Going on from the {len(search.history.evaluations)} evaluations in {output}.")
    with progress_bar("Searching") as show:
        history = search.finish(show)
    winners = history.top(top)
    cnas_folder.write_results(folder, search, winners)
    count = len(history.evaluations)
    say(f"Wrote {output}: {count} nets of {searched.name}, {history.failures} failed.")
    _print_winners(winners, [*table_names, *devices], as_json)


def _tables_first(context: typer.Context, limits_ms: list[float], count: int) -> list[float]:
    """Returns the limits of the tables and then those of the devices.

    Each limit belongs to the --table or the --device that was typed in the same position.
    """
    if len(limits_ms) != count:
        raise InputError("give one --max-latency for each --table or --device, in the same order")
    owners = typed_order(context, "table", "device") or ["table"] * count
    alternate = typed_order(context, "table", "device", "max_latency")[::2] == owners
    if not alternate and ("device", "table") in pairwise(owners):
        raise InputError("put each --max-latency right after its own --table or --device")
    pairs = sorted(zip(owners, limits_ms, strict=True), key=lambda pair: pair[0] == "device")
    return [limit for _, limit in pairs]


def _open_with_rules(
    name: str, rules: Path | None, server: str | None, device: str | None
) -> "Space":
    from latency_tables.spaces.builtin_spaces import plain_name
    from latency_tables.spaces.variants import changed
    from pfnas_client.cnas.rules import read_rules

    spelled = read_rules(rules) if rules else []
    return changed(open_space(name, server, device), list(map(plain_name, spelled)))


def _at_shared_resolutions(space: "Space", tables: list["LatencyTable"]) -> "Space":
    """Narrows the space to the resolutions that all the tables have, its own if there are any."""
    covered = [set(table.own_space.resolutions) for table in tables if table.own_space]
    if not covered:
        return space
    shared = set.intersection(*covered)
    if not shared:
        raise InputError("the tables have no resolution in common")
    return space.at(shared.intersection(space.resolutions) or shared)


def _read_count(text: str | None) -> float | None:
    if text is None:
        return None
    found = _COUNT.fullmatch(text.strip().lower().replace("_", ""))
    if not found:
        raise InputError(f"{excerpt(text)} is not a count; write 2200000, 2.2M or 300k")
    return float(Decimal(found["number"]) * _FACTOR_BY_SUFFIX[found["suffix"]])


def _read_weights(text: str | None) -> dict[str, float]:
    pairs = [part.split("=") for part in text.split(",")] if text else []
    try:
        weights = {name.strip().lower(): float(weight) for name, weight in pairs}
    except ValueError:
        raise InputError(f"--weights {excerpt(text)}: write them as params=1,macs=0.025") from None
    if len(weights) < len(pairs):
        raise InputError(f"--weights {excerpt(text)} names one figure twice")
    return weights


def _print_winners(winners: list["Winner"], table_names: list[str], as_json: bool) -> None:
    labels = ["latency_ms"] if len(table_names) == 1 else [f"ms on {name}" for name in table_names]
    rows = []
    for winner in winners:
        latencies_ms = [prediction["latency_ms"] for prediction in winner["latencies"]]
        rows.append(winner | dict(zip(labels, latencies_ms, strict=True)))
    columns = ["accuracy", "params", "cnas_macs", "activations", *labels, "arch"]
    emit(winners, as_json, aligned(rows, columns))
