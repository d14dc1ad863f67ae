"""Prints the latencies that `bench` measures and `predict` prices."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from latency_tables.errors import InputError, NotCoveredError
from pfnas_client.cli.output import Row, aligned, emit, say
from pfnas_client.cli.terminal import one_line

if TYPE_CHECKING:
    from latency_tables import LatencyTable
    from pfnas_client.results import Latency

_NODES_NAMED = 3
# Any other value of these conditions changes what a latency means, so it stands beside the number.
_USUAL_CONDITIONS = {
    "fully_delegated": True,
    "delegated_nodes": None,
    "shape_ops_on_cpu": 0,
    "thermal_status": 0,
}


def each_model(models: list[Path], work: Callable[[Path], "Latency"]) -> list["Latency"]:
    """Returns the result of `work` for each model, under the model's path.

    Among several, a model that is refused gets a result with an error, and the others go on. So
    does a single model that is valid but has no price.
    """
    results = []
    for path in models:
        try:
            result = work(path)
        except InputError as error:
            if len(models) == 1 and not isinstance(error, NotCoveredError):
                raise
            reason = str(error).removeprefix(f"{path}: ")
            result = {"latency_ms": None, "low_ms": None, "high_ms": None, "error": reason}
        result["model"] = str(path)
        results.append(result)
    return results


def say_if_poor(table: "LatencyTable") -> None:
    """Repeats a poor verdict to whoever relies on the table, who may not have seen its build."""
    error = table.error
    if error and error.verdict == "poor":
        verdict = f"The table {table.id} is poor, with a mean error of {error.mean_percent:.1f}%."
        say(one_line(" ".join([verdict, *error.warnings])))


def emit_latencies(results: list["Latency"], per_op: bool, as_json: bool) -> None:
    """Prints the results. If any has an error, it says so and ends the command with status 1."""
    emit(results, as_json, "" if as_json else _as_text(results, per_op))
    if not as_json:
        _say_conditions(results)
    if any(result.get("disturbed") for result in results):
        say("A disturbed result shared the device with other work, and may be too high.")
    failures = [result for result in results if result.get("error")]
    for result in failures:
        say(f"latlab: {_subject(result)}: {result['error']}")
    if failures:
        raise typer.Exit(1)


def _as_text(results: list["Latency"], per_op: bool) -> str:
    """Returns the table of latencies, below each result's breakdown if those are wanted."""
    sections = []
    if per_op:
        for result in results:
            parts = _breakdown(result)
            if parts:
                sections.append(f"{_subject(result)}\n{aligned(parts, list(parts[0]))}")

    rows = [{**result, "note": _note(result)} for result in results]
    columns = ["latency_ms", "low_ms", "high_ms"]
    if any(row["note"] for row in rows):
        columns.append("note")
    columns.append("model" if "model" in results[0] else "arch")
    return "\n\n".join([*sections, aligned(rows, columns)])


def _subject(result: "Latency") -> str:
    return one_line(result.get("model") or result["arch"])


def _note(result: "Latency") -> str | None:
    """Returns what the user must know in order to read a measured number, if there is anything."""
    notes = ["disturbed"] if result.get("disturbed") else []
    for name, value in (result.get("conditions") or {}).items():
        if value != _USUAL_CONDITIONS.get(name, value):
            notes.append(_in_words(name, value))
    return "; ".join(notes) or None


def _say_conditions(results: list["Latency"]) -> None:
    """Prints everything that the runtime reported beside the last result, such as temperatures."""
    conditions = results[-1].get("conditions")
    if conditions:
        readings = [_in_words(name, value) for name, value in conditions.items()]
        say(one_line(f"Conditions at the last result: {', '.join(readings)}"))


def _in_words(name: str, value: bool | float | str) -> str:
    words = name.replace("_", " ")
    if isinstance(value, bool):
        return f"{words}: {'yes' if value else 'no'}"
    return f"{words}: {value}"


def _breakdown(result: "Latency") -> list[Row]:
    """Returns a row for each of a result's blocks, or else for each of its kernels."""
    total_ms = result["latency_ms"]
    if not total_ms:
        return []
    if "blocks" in result:
        return [
            {"ms": ms, "share": f"{ms / total_ms:.1%}", "block": name}
            for name, ms in result["blocks"].items()
        ]
    return [
        {
            "ms": kernel["latency_ms"],
            "share": f"{kernel['latency_ms'] / total_ms:.1%}",
            "kernel": kernel["kernel"],
            "output": "x".join(map(str, kernel["shape"])),
            "nodes": _name_nodes(kernel["nodes"]),
        }
        for kernel in result.get("kernels", [])
    ]


def _name_nodes(names: list[str]) -> str:
    shown = names[:_NODES_NAMED]
    if len(names) > len(shown):
        shown.append(f"{len(names) - len(shown)} more")
    return " + ".join(shown) or "(a change of layout)"
