"""The commands `search pfnas` and `search ask`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latency_tables.errors import InputError, MeasurementError, excerpt, listing
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import device_table, for_archs, open_device, open_space, open_table
from pfnas_client.cli.target_options import settings_like
from pfnas_client.search import SOURCES

if TYPE_CHECKING:
    from latency_tables import Space, Table
    from pfnas_client.pfnas import Frontier

search = typer.Typer(help="Find the best nets within budgets.", no_args_is_help=True)

Verify = Annotated[
    bool, typer.Option("--verify", help="Measure the winners here. --device measures them there.")
]
Measure = Callable[..., list[dict[str, Any]]]


@search.command()
@o.with_settings
def pfnas(
    table: Annotated[
        str,
        typer.Argument(help="A table's file or id; or a space, for --device's table or for none."),
    ],
    output: o.Folder,
    settings: dict[str, Any],
    accuracy: Annotated[str | None, typer.Option(metavar="SOURCE", help=SOURCES)] = None,
    budgets: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="As in 20,30,40. By default, five over the range."),
    ] = None,
    budget_in: Annotated[
        str, typer.Option(help="latency (ms), macs (millions) or memory (MB).")
    ] = "latency",
    for_space: o.ForSpace = None,
    resolutions: o.Resolutions = None,
    method: Annotated[
        str, typer.Option(help="refined, paper, multi-objective, random or evolution.")
    ] = "refined",
    per_budget: Annotated[
        bool, typer.Option("--per-budget", help="Train a controller for each budget.")
    ] = False,
    samples: Annotated[int, typer.Option(help="Random nets to learn from.")] = 16_000,
    measure_samples: Annotated[
        bool, typer.Option("--measure-samples", help="Time them on the device, as the paper does.")
    ] = False,
    triplets: Annotated[
        Path | None, typer.Option(help="Learn from this file's archs, latencies and accuracies.")
    ] = None,
    latency_column: Annotated[str | None, typer.Option(help="In --triplets.")] = None,
    accuracy_column: o.AccuracyColumn = None,
    data: o.Data = None,
    train_steps: o.TrainSteps = 200,
    train_on: o.TrainOn = "cpu",
    steps: Annotated[int, typer.Option(min=10, max=1_000_000, help="Of training.")] = 900,
    seed: o.Seed = 0,
    verify: Verify = False,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Train once, and get the most accurate net for each budget."""
    from pfnas_client import pfnas as library
    from pfnas_client.pfnas import methods, plots, sampling
    from pfnas_client.search.accuracy import SourceOptions, open_accuracy
    from pfnas_client.search.costs import Cost

    out.reserve_stdout()
    own_timings = bool(triplets or measure_samples)
    if (own_timings and budget_in != "latency") or (triplets and measure_samples):
        raise InputError("--triplets and --measure-samples each go alone, with a latency budget")
    if not (accuracy or triplets):
        raise InputError(f"give --accuracy: {SOURCES}")
    wanted, sizes, known = _read_budgets(budgets), o.read_resolutions(resolutions), None
    space, priced = _start(
        table, for_space, sizes, server, None if own_timings else device, settings
    )
    if triplets:
        space, known, source = sampling.from_file(
            triplets, space, sizes, latency_column, accuracy_column
        )
    else:
        space = space.at(sizes)
    if server and not (priced or own_timings) and budget_in == "latency":
        raise InputError("a latency budget needs a table: add --device, or give a table's id")
    if priced or not own_timings:
        methods.check_settings(Cost(space, priced, budget_in), wanted, method, per_budget, samples)
    if accuracy:
        source = open_accuracy(
            accuracy, space, SourceOptions(accuracy_column, data, train_steps, train_on)
        )
    out.claim_folder(output, "controller.npz")

    on_device = verify or measure_samples or bool(device or settings)
    with _measuring(on_device, space, priced, budget_in, server, device, settings) as measure:
        if measure and measure_samples:
            known = sampling.measured(space, samples, seed, source, lambda archs: measure(archs, 1))
        if known and priced is None:
            priced = sampling.table_of(space, known)
        with out.progress_bar("Searching") as show:
            frontier = library.search(
                priced or space, source, wanted, budget_in=budget_in, resolutions=space.resolutions,
                method=method, per_budget=per_budget, samples=samples, triplets=known, steps=steps,
                seed=seed, progress=show,
            )  # fmt: skip
        try:
            results = _answer(frontier, frontier.budgets, measure)
        finally:
            library.save_frontier(frontier, output)
    out.write_winners(output, {f"{r[_budget_key(r)]:g}": r for r in results}, results)
    plots.plot_frontier(frontier, results, output / "frontier.png")
    plots.plot_histograms(frontier, output / "histograms.png")
    out.say(f"Wrote {output}. For another budget: latlab search ask {output} --budgets N")
    _print(results, as_json)


@search.command()
@o.with_settings
def ask(
    folder: Annotated[Path, typer.Argument(help="What `search pfnas` wrote.")],
    budgets: Annotated[str, typer.Option(metavar="LIST", help="As in 25 or 25,35.")],
    settings: dict[str, Any],
    accuracy: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="The search's own, to score fresh samples too."),
    ] = None,
    verify: Verify = False,
    as_json: o.AsJson = False,
    server: o.Server = None,
    device: o.Device = None,
) -> None:
    """Get nets for new budgets from a finished search."""
    from pfnas_client.pfnas import load_frontier

    out.reserve_stdout()
    frontier, wanted = load_frontier(folder, accuracy), _read_budgets(budgets)
    cost, on_device = frontier.cost, verify or bool(device or settings)
    cost.require_reachable(wanted)
    with _measuring(
        on_device, cost.space, cost.table, cost.kind, server, device, settings
    ) as measure:
        _print(_answer(frontier, wanted, measure), as_json)


def _read_budgets(text: str | None) -> list[float]:
    try:
        return [] if text is None else list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise InputError(f"--budgets {excerpt(text)}: write numbers, as in 20,30.5,40") from None


def _start(
    name: str, for_space: str | None, sizes: list[int] | None, server: str | None,
    device: str | None, settings: dict[str, Any],
) -> tuple["Space", "Table | None"]:  # fmt: skip
    if (
        name.lower().endswith(".json")
        or re.fullmatch("[0-9a-f]{16}", name)
        or (Path(name).is_file() and not name.lower().endswith((".yaml", ".yml", ".py")))
    ):
        space = open_space(for_space, server).at(sizes) if for_space else None
        table = for_archs(open_table(name, server), space)
    elif device:
        space = open_space(name, server).at(sizes)
        table = device_table(server, device, space, settings or None).on(space)
    else:
        return open_space(name, server), None
    return table.space, table


@contextmanager
def _measuring(
    wanted: bool, space: "Space", table: "Table | None", budget_in: str, server: str | None,
    device: str | None, settings: dict[str, Any],
) -> Iterator[Measure | None]:  # fmt: skip
    """Opened before the search, so that a device that cannot measure says so at once."""
    if not wanted:
        yield None
        return
    if budget_in != "latency":
        raise InputError(f"only a latency budget can be measured, not one in {budget_in}")
    server = server if device else None
    settings = settings_like(table.target if table else None, settings, bool(server))
    with open_device(server, device, settings) as (client, on):
        if server:
            _require_offered(client.devices(), str(device), settings)

        def measure(archs: list[str], visits: int = 9) -> list[dict[str, Any]]:
            with out.job_progress("Measuring") as show:
                return client.benchmark(
                    space, archs, visits=visits, fresh=True, progress=show, **on
                )

        yield measure


def _require_offered(devices: list[dict[str, Any]], name: str, settings: dict[str, Any]) -> None:
    found = next((each for each in devices if each["name"] == name), None)
    if found is None:
        names = listing(each["name"] for each in devices)
        raise MeasurementError(f"unknown device {excerpt(name)}; there are {names}")
    offered = [found["target"], *found["other_targets"].values()]
    if not any(all(target[key] == settings[key] for key in settings) for target in offered):
        raise MeasurementError(
            f"the table is for {settings}, and {name} runs {out.describe_target(found['target'])}"
        )


def _answer(
    frontier: "Frontier", budgets: list[float], measure: Measure | None
) -> list[dict[str, Any]]:
    from pfnas_client.pfnas import verified

    return verified(frontier, measure, budgets) if measure else list(map(frontier.ask, budgets))


def _budget_key(result: dict[str, Any]) -> str:
    return next(key for key in result if key.startswith("budget_"))


def _print(results: list[dict[str, Any]], as_json: bool) -> None:
    key = _budget_key(results[0])
    spent = {
        "budget_ms": ["high_ms", "source", *["replaced"] * ("replaced" in results[0])],
        "budget_mb": ["peak_activations"],
    }.get(key, ["macs"])
    out.emit_rows(results, [key, "accuracy", "latency_ms", *spent, "arch"], as_json)
    failures = [result["error"] for result in results if "error" in result]
    for failure in failures:
        out.say(f"latlab: {failure}")
    if failures:
        raise typer.Exit(1)
