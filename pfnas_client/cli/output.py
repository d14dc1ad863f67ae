"""How results and progress are shown."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latency_tables.base.typed_json import to_json
from latency_tables.errors import InputError, NotCoveredError

if TYPE_CHECKING:
    from latency_tables.tables.interface import LatencyTable

_LINE_EVERY_S = 5.0
_LATENCY = ("latency_ms", "low_ms", "high_ms")
_VERDICTS = {
    "poor": "This table is poor. If a longer --seconds on an idle device does not help, no sum "
    "describes it: measure the nets you care about with `latlab bench`.",
    "noisy": "The device was too noisy to judge this table. Quieten it, or raise --seconds.",
}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def reserve_stdout() -> None:
    """Before running users' code: what it prints must not end up in the results."""
    sys.stdout = sys.stderr


def emit(document: Any, as_json: bool, text: str) -> None:
    print(json.dumps(document) if as_json else text, file=sys.__stdout__, flush=True)


def emit_rows(rows: list[dict[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    emit(rows, as_json, "" if as_json else aligned(rows, columns))


def each_model(models: list[Path], work: Callable[[Path], dict[str, Any]]) -> list[dict[str, Any]]:
    """Among several, one that is refused fails alone."""
    results = []
    for path in models:
        try:
            result = work(path)
        except InputError as error:
            if len(models) == 1 and not isinstance(error, NotCoveredError):
                raise
            result = dict.fromkeys(_LATENCY) | {"error": str(error).removeprefix(f"{path}: ")}
        results.append({"model": ""} | result | {"model": str(path)})
    return results


def emit_latencies(results: list[dict[str, Any]], per_op: bool, as_json: bool) -> None:
    """Ends the command, with status 1 if any result has an error."""
    subject = "model" if "model" in results[0] else "arch"
    parts = [] if as_json else [aligned(results, [*_LATENCY, subject])]
    for result in results if per_op and not as_json else ():
        if rows := _breakdown(result):
            parts += [f"{result[subject]}\n{aligned(rows, list(rows[0]))}"]
    emit(results, as_json, "\n\n".join(parts[1:] + parts[:1]))
    failures = [result for result in results if "error" in result]
    for result in failures:
        say(f"latlab: {result[subject]}: {result['error']}")
    sys.exit(1 if failures else 0)


def _breakdown(result: dict[str, Any]) -> list[dict[str, Any]]:
    def cells(ms: float) -> dict[str, Any]:
        return {"ms": ms, "share": f"{ms / result['latency_ms']:.1%}"}

    return [cells(ms) | {"block": name} for name, ms in result.get("blocks", {}).items()] or [
        cells(row["latency_ms"])
        | {"kernel": row["kernel"], "output": "x".join(map(str, row["shape"]))}
        | {"nodes": _nodes(row["nodes"])}
        for row in result.get("kernels", ())
    ]


def _nodes(names: list[str]) -> str:
    shown = [repr(name)[1:-1] for name in names[:3]] + [f"{len(names) - 3} more"] * (len(names) > 3)
    return " + ".join(shown) or "(a change of layout)"


def aligned(rows: list[dict[str, Any]], columns: Sequence[str]) -> str:
    lines = [list(columns), *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return (
        ",".join(map(str, value))
        if isinstance(value, list)
        else "-"
        if value is None
        else str(value)
    )


def describe_target(target: dict[str, Any]) -> str:
    threads = f"{target['threads']} thread{'s' * (target['threads'] > 1)}"
    return (
        f"{target['hardware']}; {target['runtime']} {target['runtime_version']}, "
        f"{target['backend']}, {threads}, batch {target['batch']}, {target['precision']}"
    )


def check_outputs(output: Path, report: Path | None, *inputs: Path) -> None:
    from latency_tables.base.disk import require_writable

    require_writable(output)
    for other in (*inputs, *filter(None, [report])):
        if other.resolve() == output.resolve():
            raise InputError(f"-o {output} would overwrite {other}")
    if report:
        from latency_tables.exchange.pictures import require_picture

        require_picture(report)


def claim_folder(folder: Path, own_file: str) -> None:
    """Makes a search's folder, unless another kind of search has its results there."""
    from latency_tables.base.disk import require_writable
    from latency_tables.base.outputs import make_folder

    if (folder / "results.json").exists() and not (folder / own_file).exists():
        raise InputError(f"{folder} holds other results; choose another -o")
    make_folder(folder)
    require_writable(folder / own_file)


def write_winners(
    folder: Path, named: dict[Any, dict[str, Any]], results: list[dict[str, Any]]
) -> None:
    """Winners of an earlier search in this folder are removed."""
    from latency_tables.base.disk import write_whole

    for stale in folder.glob("winner-[0-9]*.json") if (folder / "results.json").exists() else ():
        stale.unlink()
    write_whole(folder / "results.json", json.dumps(results, indent=1).encode())
    for name, result in named.items():
        if result["arch"]:
            write_whole(folder / f"winner-{name}.json", json.dumps(result["subnet"]).encode())


def deliver(table: "LatencyTable", output: Path, report: Path | None, as_json: bool) -> None:
    """Saves a new table and says how good it is."""
    from latency_tables.tables.file import save_table

    save_table(table, output)
    if report:
        from latency_tables.exchange.report import write_report

        write_report(table, report)
    summary = to_json(table.summary())
    sizes, source = summary["resolutions"], summary["source"]
    if sizes:
        span = (
            _cell(sizes) if len(sizes) < 8 else f"{len(sizes)} sizes from {sizes[0]} to {sizes[-1]}"
        )
        where = f"at resolution{'s' * (len(sizes) > 1)} {span}"
        lines = [f"Wrote {output}: {summary['rows']} blocks of {summary['space']} {where}"]
    else:
        lines = [
            f"Wrote {output}: {summary['rows']} kinds of kernel, from {source['kernels']:,} timed"
        ]
    if added := source.get("added"):
        lines.append(f"--cover added {'; '.join(added)}")
    if reused := source.get("reused_blocks"):
        lines.append(f"{reused} blocks were known from an earlier build, and were not timed again")
    if table.target:
        lines.append(table.target.describe())
    if summary["missing_rows"]:
        lines.append(
            f"{summary['missing_rows']} blocks have no number; nets with them are refused."
        )
    emit(
        summary | {"path": str(output)}, as_json, "\n".join(lines + _error_lines(summary["error"]))
    )


def _error_lines(error: dict[str, Any] | None) -> list[str]:
    if error is None:
        return ["It has no measured error and no intervals. `latlab check` tests it on a device."]
    rows = {
        "this table": "mean_percent",
        "  with the device's drift taken out": "drift_corrected_percent",
        "a line through MACs": "macs_fit_percent",
        "a sum of blocks timed alone": "lone_sum_percent",
        "repeat noise: one visit against another": "noise_percent",
    }
    return [
        f"\nMean error on {error['nets']} whole nets it was not fitted to ({error['method']}):",
        *(
            f"  {text:<41}{error[key]:5.1f}%"
            for text, key in rows.items()
            if error.get(key) is not None
        ),
        f"{error['within_5_percent']:.0f}% are within 5%; "
        f"Kendall's tau is {error['kendall_tau']:.3f}.",
        *error["warnings"],
        *filter(None, [_VERDICTS.get(error["verdict"])]),
    ]


@contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[float, str], None]]:
    """Takes the share done and a note. Off a terminal it prints a line now and then."""
    if not sys.stderr.isatty():
        said_at = time.monotonic() - _LINE_EVERY_S + 0.5

        def line(share: float, note: str) -> None:
            nonlocal said_at
            if time.monotonic() - said_at >= _LINE_EVERY_S:
                said_at = time.monotonic()
                say(f"{doing}: {share:.0%}, {note}")

        yield line
        return
    from rich import console, progress

    note = progress.TextColumn("{task.fields[note]}", markup=False)
    columns = doing, progress.BarColumn(), progress.TaskProgressColumn(), note
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, auto_refresh=False) as bar:
        task = bar.add_task(doing, total=1, note="")
        yield lambda share, note: bar.update(task, completed=share, note=note, refresh=True)


@contextmanager
def job_progress(doing: str) -> Iterator[Callable[[dict[str, Any]], None]]:
    with progress_bar(doing) as show:

        def update(job: dict[str, Any]) -> None:
            if job.get("resumed"):
                say(f"Resuming the build that was under way: {job['done']} visits are done.")
            whole_s = job["budget_s"] or job["spent_s"] * job["total"] / max(job["done"], 1)
            left = f", about {max(whole_s - job['spent_s'], 1):.0f} s left" if whole_s else ""
            note = (
                f"waiting: {job['waiting_for']}"
                if job["waiting_for"]
                else f"{job['done']} visits{left}"
            )
            if (
                job["budget_s"]
                and job["done"] == job["total"] > 0
                and job["spent_s"] > 0.95 * whole_s
            ):
                note = "fitting the table"
            show(min(job["spent_s"] / whole_s, 0.99) if whole_s else 0, note)

        yield update
