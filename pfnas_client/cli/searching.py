"""The commands `search pfnas` and `search ask`."""

import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from latency_tables.errors import InputError, excerpt
from pfnas_client.cli import options
from pfnas_client.cli.connecting import device_table, open_space, open_table
from pfnas_client.cli.latencies import say_if_poor
from pfnas_client.cli.output import emit_rows, progress_bar, reserve_stdout, say
from pfnas_client.cli.search_device import (
    DeviceChoice,
    MeasureArchs,
    measuring,
    require_latency_budget,
)
from pfnas_client.cli.search_options import check_source_options, named_files, refuse_unused
from pfnas_client.cli.target_options import GivenOptions, with_settings
from pfnas_client.search import SOURCES

if TYPE_CHECKING:
    from latency_tables import Space, Table
    from pfnas_client.pfnas import Frontier
    from pfnas_client.pfnas.folder import SearchPlan
    from pfnas_client.pfnas.measured_triplets import TripletsFile
    from pfnas_client.search.accuracy import Accuracy
    from pfnas_client.search.sources import SourceOptions
    from pfnas_client.search.winners import Winner

search = typer.Typer(help="Find the best nets within budgets.", no_args_is_help=True)

Verify = Annotated[
    bool, typer.Option("--verify", help="Measure the winners here. --device measures them there.")
]

# These repeat the library's defaults, which cannot be imported without waiting for torch.
_SAMPLES, _STEPS = 16_000, 900
_COLUMNS_BY_BUDGET_KEY = {
    "budget_ms": ["high_ms", "source"],
    "budget_mb": ["peak_activations"],
    "budget_million_macs": ["macs"],
}


@search.command()
@with_settings
def pfnas(
    table: Annotated[
        str,
        typer.Argument(help="A table's file or id; or a space, for --device's table or for none."),
    ],
    output: options.Folder,
    settings: GivenOptions,
    accuracy: Annotated[str | None, typer.Option(metavar="SOURCE", help=SOURCES)] = None,
    budgets: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="As in 20,30,40. By default, five over the range."),
    ] = None,
    budget_in: Annotated[
        str, typer.Option(help="latency (ms), macs (millions) or memory (MB).")
    ] = "latency",
    for_space: options.ForSpace = None,
    resolutions: options.Resolutions = None,
    method: Annotated[
        str, typer.Option(help="refined, paper, multi-objective, random or evolution.")
    ] = "refined",
    per_budget: Annotated[
        bool, typer.Option("--per-budget", help="Train a controller for each budget.")
    ] = False,
    samples: Annotated[int, typer.Option(help="Random nets to learn from.")] = _SAMPLES,
    measure_samples: Annotated[
        bool, typer.Option("--measure-samples", help="Time them on the device, as the paper does.")
    ] = False,
    triplets: Annotated[
        Path | None, typer.Option(help="Learn from this file's archs, latencies and accuracies.")
    ] = None,
    latency_column: Annotated[str | None, typer.Option(help="In --triplets.")] = None,
    accuracy_column: options.AccuracyColumn = None,
    data: options.Data = None,
    train_steps: options.TrainSteps = 200,
    train_on: options.TrainOn = "cpu",
    steps: Annotated[int, typer.Option(min=10, max=1_000_000, help="Of training.")] = _STEPS,
    seed: options.Seed = 0,
    verify: Verify = False,
    force: options.Force = False,
    as_json: options.AsJson = False,
    server: options.Server = None,
    device: options.Device = None,
) -> None:
    """Train once, and get the most accurate net for each budget."""
    from pfnas_client.pfnas import folder as pfnas_folder
    from pfnas_client.pfnas.measured_triplets import read_triplets
    from pfnas_client.pfnas.methods import check_settings
    from pfnas_client.results_folder import ResultsFolder
    from pfnas_client.search.costs import CostFunction
    from pfnas_client.search.sources import SourceOptions

    reserve_stdout()
    wanted, pixels = _read_budgets(budgets), options.read_resolutions(resolutions)
    choice = DeviceChoice(server, device, settings)
    source_options = SourceOptions(accuracy_column, data, train_steps, train_on)
    has_own_timings = bool(triplets or measure_samples)
    uses_device = verify or measure_samples or choice.is_given
    check_settings(budget_in, wanted, method, per_budget, samples)
    if (has_own_timings and budget_in != "latency") or (triplets and measure_samples):
        raise InputError("--triplets and --measure-samples each go alone, with a latency budget")
    if uses_device:
        require_latency_budget(budget_in)
    check_source_options(accuracy, source_options, has_triplets=bool(triplets), has_cluster=False)
    refuse_unused("--latency-column", bool(latency_column), bool(triplets), "--triplets")
    refuse_unused("--samples", samples != _SAMPLES, not triplets, "random nets, not --triplets")
    refuse_unused("--steps", steps != _STEPS, method != "random", "any other --method")

    space, prices = _open_space_and_table(table, for_space, pixels, choice, has_own_timings)
    file = read_triplets(triplets, space, latency_column, accuracy_column) if triplets else None
    if file and not pixels:
        pixels = file.triplets.nets[:, -1].tolist()
    space = space.at(pixels)
    if server and budget_in == "latency" and not (prices or has_own_timings):
        raise InputError("a latency budget needs a table: add --device, or give a table's id")
    if prices or not has_own_timings:
        CostFunction(space, prices, budget_in).require_reachable(wanted)
    plan = pfnas_folder.SearchPlan(
        space=space,
        table=prices,
        accuracy=_open_source(accuracy, file, space, source_options),
        options=source_options,
        budget_in=budget_in,
        budgets=wanted,
        method=method,
        per_budget=per_budget,
        samples=samples,
        measure_samples=measure_samples,
        triplets=file.triplets if file else None,
        steps=steps,
        seed=seed,
    )
    inputs = [*named_files(table, for_space, triplets), *plan.accuracy.inputs]
    folder = ResultsFolder(output, force=force, inputs=inputs)
    pfnas_folder.open_folder(folder, plan)

    with measuring(choice, space, prices) if uses_device else nullcontext() as measure:
        frontier = _run_search(plan, measure)
        try:
            winners = _answer(frontier, frontier.budgets, measure)
        except BaseException:  # A device that fails must not cost the user the search.
            pfnas_folder.save_controller(folder, plan, frontier)
            raise
    pfnas_folder.write_results(folder, plan, frontier, winners)
    say(f"Wrote {output}. For another budget: latlab search ask {output} --budgets N")
    _print_winners(winners, as_json)


@search.command()
@with_settings
def ask(
    folder: Annotated[Path, typer.Argument(help="What `search pfnas` wrote.")],
    budgets: Annotated[str, typer.Option(metavar="LIST", help="As in 25 or 25,35.")],
    settings: GivenOptions,
    accuracy: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="The search's own, to score fresh samples too."),
    ] = None,
    verify: Verify = False,
    as_json: options.AsJson = False,
    server: options.Server = None,
    device: options.Device = None,
) -> None:
    """Get nets for new budgets from a finished search."""
    from pfnas_client.pfnas import load_frontier

    reserve_stdout()
    wanted, frontier = _read_budgets(budgets), load_frontier(folder, accuracy)
    refuse_unused("--accuracy", bool(accuracy), bool(frontier.controllers), "a trained controller")
    cost, choice = frontier.cost, DeviceChoice(server, device, settings)
    cost.require_reachable(wanted)
    uses_device = verify or choice.is_given
    if uses_device:
        require_latency_budget(cost.kind)
    with measuring(choice, cost.space, cost.table) if uses_device else nullcontext() as measure:
        winners = _answer(frontier, wanted, measure)
    _print_winners(winners, as_json)


def _read_budgets(text: str | None) -> list[float]:
    try:
        return [] if text is None else list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise InputError(f"--budgets {excerpt(text)}: write numbers, as in 20,30.5,40") from None


def _names_table(name: str) -> bool:
    """Says whether the command's argument is a table, and not a space."""
    if name.lower().endswith(".json") or re.fullmatch("[0-9a-f]{16}", name):
        return True
    return Path(name).is_file() and not name.lower().endswith((".yaml", ".yml", ".py"))


def _open_space_and_table(
    name: str,
    for_space: str | None,
    pixels: list[int] | None,
    choice: DeviceChoice,
    has_own_timings: bool,
) -> tuple["Space", "Table | None"]:
    """Returns the space to search, and its table if the user has named one or a device."""
    server = choice.server
    refuse_unused("--space", bool(for_space), _names_table(name), "a table")
    if _names_table(name):
        opened = open_table(name, server)
        if not (for_space or opened.own_space):
            raise InputError("this is a kernel table: name the space to search with --space")
        table = opened.on(open_space(for_space, server).at(pixels) if for_space else None)
    elif choice.device and not has_own_timings:
        space = open_space(name, server, choice.device).at(pixels)
        table = device_table(server, choice.device, space, choice.settings or None).on(space)
    else:
        return open_space(name, server, choice.device), None
    say_if_poor(table)
    return table.space, table


def _open_source(
    accuracy: str | None,
    file: "TripletsFile | None",
    space: "Space",
    source_options: "SourceOptions",
) -> "Accuracy":
    """Opens --accuracy. Without it, a predictor is fitted to the accuracies in --triplets."""
    from pfnas_client.pfnas.measured_triplets import require_same_scale
    from pfnas_client.search.sources import fit_accuracy, open_accuracy

    if accuracy:
        source = open_accuracy(accuracy, space, source_options)
        if file:
            require_same_scale(file, source)
        return source
    if file:
        return fit_accuracy(file.records, space, source_options.column)
    raise InputError(f"give --accuracy: {SOURCES}")


def _run_search(plan: "SearchPlan", measure: MeasureArchs | None) -> "Frontier":
    """Measures the samples and fits a table if the plan needs that, and then searches."""
    from latency_tables.fitting.from_measurements import fit_table
    from pfnas_client.pfnas import methods
    from pfnas_client.pfnas.measured_triplets import measure_triplets

    space, table, triplets = plan.space, plan.table, plan.triplets
    if measure and plan.measure_samples:
        measure_once = partial(measure, visits=1)
        triplets = measure_triplets(space, plan.samples, plan.seed, plan.accuracy, measure_once)
    if triplets and table is None:
        table = fit_table(space, triplets.nets, triplets.cost, space.resolutions)
    with progress_bar("Searching") as show:
        return methods.search(
            table or space,
            plan.accuracy,
            plan.budgets,
            budget_in=plan.budget_in,
            resolutions=space.resolutions,
            method=plan.method,
            per_budget=plan.per_budget,
            samples=plan.samples,
            triplets=triplets,
            steps=plan.steps,
            seed=plan.seed,
            progress=show,
        )


def _answer(
    frontier: "Frontier", budgets: list[float], measure: MeasureArchs | None
) -> list["Winner"]:
    from pfnas_client.pfnas import verified

    return verified(frontier, measure, budgets) if measure else list(map(frontier.ask, budgets))


def _print_winners(winners: list["Winner"], as_json: bool) -> None:
    """Prints the results. It ends the command with status 1 if some budget was not met."""
    budget_key = next(key for key in _COLUMNS_BY_BUDGET_KEY if key in winners[0])
    columns = [budget_key, "accuracy", "latency_ms", *_COLUMNS_BY_BUDGET_KEY[budget_key]]
    if any("replaced" in winner for winner in winners):
        columns.append("replaced")
    emit_rows(winners, [*columns, "arch"], as_json)
    failures = [winner["error"] for winner in winners if "error" in winner]
    for failure in failures:
        say(f"latlab: {failure}")
    if failures:
        raise typer.Exit(1)
