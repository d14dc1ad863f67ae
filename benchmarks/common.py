"""What the benchmark scripts share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

LATLAB = [sys.executable, "-m", "pfnas_client"]


class Ran(NamedTuple):
    document: Any
    seconds: float
    peak_mb: float


def data_folder() -> Path:
    if not os.environ.get("LATLAB_DATA"):
        sys.exit(
            "set LATLAB_DATA to the folder of public data; docs/figures.md lists what it holds"
        )
    return Path(os.environ["LATLAB_DATA"])


def run_latlab(*arguments: object, home: Path) -> Ran:
    """One command, with the peak memory of all its processes together."""
    start, peak = time.perf_counter(), 0
    environment = os.environ | {"LATLAB_HOME": str(home), "LATLAB_SERVER": ""}
    command = [*LATLAB, *map(str, arguments), "--json"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment)
    while True:
        try:
            out, err = process.communicate(timeout=1.0 if peak else 0.2)
            break
        except subprocess.TimeoutExpired:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.Error:
                continue
    if process.returncode:
        sys.exit(f"{' '.join(command[3:])} failed:\n{err.decode()}")
    return Ran(json.loads(out), time.perf_counter() - start, peak / 1e6)


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def show(rows: list[dict[str, Any]]) -> None:
    """As a Markdown table."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        cells = (row.get(name, "") for name in columns)
        print(f"| {' | '.join(f'{c:.4g}' if isinstance(c, float) else str(c) for c in cells)} |")
    print(flush=True)
