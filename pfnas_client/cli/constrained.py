"""The command `search cnas`."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from latency_tables.errors import InputError, excerpt
from pfnas_client.cli import options as o
from pfnas_client.cli import output as out
from pfnas_client.cli.connecting import device_table, open_space, open_table
from pfnas_client.search import SOURCES

Count = Annotated[str | None, typer.Option(metavar="N", help="As in 2200000, 2.2M or 300k.")]


def cnas(
    space: o.SpaceName,
    accuracy: Annotated[str, typer.Option(metavar="SOURCE", help=SOURCES)],
    output: o.Folder,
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
        list[str] | None, typer.Option(metavar="NAME", help="As --table, with the server's for it.")
    ] = None,
    max_latency: Annotated[
        list[float] | None,
        typer.Option(metavar="MS", help="One for each --table, then each --device."),
    ] = None,
    rules: Annotated[
        Path | None,
        typer.Option(help="A YAML file of ops to forbid and replace. Or use SPACE+polynomial."),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="In Φ, as in params=1,macs=0.025,activations=1.")
    ] = None,
    resolutions: o.Resolutions = None,
    evaluations: Annotated[int, typer.Option(help="How many nets to score.")] = 340,
    top: Annotated[int, typer.Option(min=1, help="How many nets to return.")] = 5,
    method: Annotated[
        str, typer.Option(help="feasible, or paper for the authors' settings.")
    ] = "feasible",
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Score nets on this Ray cluster.")
    ] = None,
    accuracy_column: o.AccuracyColumn = None,
    data: o.Data = None,
    train_steps: o.TrainSteps = 200,
    train_on: o.TrainOn = "cpu",
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    server: o.Server = None,
) -> None:
    """Find the most accurate nets within hard limits.

    After an interruption, or with more --evaluations, the same command carries on.
    """
    from latency_tables import Table
    from latency_tables.spaces.builtin_spaces import plain_name
    from latency_tables.spaces.variants import changed
    from pfnas_client import cnas as library
    from pfnas_client.cnas.plot import plot_front
    from pfnas_client.cnas.rules import read_rules
    from pfnas_client.search.accuracy import SourceOptions

    out.reserve_stdout()
    family = changed(
        open_space(space, server), list(map(plain_name, read_rules(rules) if rules else []))
    )
    if space.lower().endswith(".json") and max_latency and not (table or device):
        table = [space]
    if len(names := [*(table or []), *(device or [])]) != len(max_latency or []):
        raise InputError("give one --max-latency for each --table or --device, in the same order")
    sizes = o.read_resolutions(resolutions)
    tables = [open_table(name, server) for name in table or []]
    tables += [device_table(server, name, family.at(sizes)) for name in device or []]
    if not sizes and (own := [each.space for each in tables if isinstance(each, Table)]):
        sizes = sorted(set.intersection(*(set(each.resolutions) for each in own)))
        sizes = [size for size in sizes if size in family.resolutions] or sizes
    params, macs, activations = map(_read_count, (max_params, max_macs, max_activations))
    limits = library.Limits(
        family.at(sizes),
        params,
        macs,
        activations,
        max_memory,
        zip(tables, max_latency or [], strict=True),
        _read_weights(weights),
    )
    out.claim_folder(output, "evaluations.json")
    if (output / "evaluations.json").exists():
        out.say(f"Going on from the scores in {output / 'evaluations.json'}.")
    with out.progress_bar("Searching") as show:
        outcome = library.search(
            limits, accuracy, evaluations=evaluations, method=method, seed=seed, ray_address=ray,
            checkpoint=output / "evaluations.json", progress=show,
            options=SourceOptions(accuracy_column, data, train_steps, train_on),
        )  # fmt: skip
    results = outcome.top(top)
    out.write_winners(output, dict(enumerate(results, 1)), results)
    plot_front(outcome, results, output / "front.png")
    failed = sum("error" in each for each in outcome.evaluations)
    out.say(f"Wrote {output}: {len(outcome.evaluations)} nets of {family.name}, {failed} failed.")
    labels = ["latency_ms"] if len(names) == 1 else [f"ms on {name}" for name in names]
    rows = [
        result
        | {label: own["latency_ms"] for label, own in zip(labels, result["latencies"], strict=True)}
        for result in results
    ]
    columns = ["accuracy", "params", "cnas_macs", "activations", *labels, "arch"]
    out.emit(results, as_json, out.aligned(rows, columns))


def _read_count(text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(
        r"(\d{1,15}(?:\.\d+)?(?:e\+?\d\d?)?)([kmg]?)", text.strip().lower().replace("_", "")
    )
    if not found:
        raise InputError(f"{excerpt(text)} is not a count; write 2200000, 2.2M or 300k")
    return float(Decimal(found[1]) * 1000 ** " kmg".index(found[2] or " "))


def _read_weights(text: str | None) -> dict[str, float]:
    try:
        pairs = (part.split("=") for part in text.split(",")) if text else ()
        return {name.strip().lower(): float(weight) for name, weight in pairs}
    except ValueError:
        raise InputError(f"--weights {excerpt(text)}: write them as params=1,macs=0.025") from None
