"""Parses what users upload in a process of its own, under limits of memory and time."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from latency_tables.base.disk import mapped
from latency_tables.base.memory import memory_limit
from latency_tables.errors import BusyError, InputError, LatlabError

MAX_SECONDS = 60.0
MAX_BYTES = 2**30  # and three times the size of the file

_turns = threading.BoundedSemaphore(2)


def run(task: str, file: Path, **arguments: Any) -> Any:
    """Calls one of this module's tasks there, and gives its result."""
    if not _turns.acquire(timeout=MAX_SECONDS):
        raise BusyError("the server is busy reading other uploads; try again")
    request = [task, str(file), arguments, MAX_BYTES + 3 * file.stat().st_size]
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=MAX_SECONDS,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"reading it took over the limit of {MAX_SECONDS:g} s") from None
    finally:
        _turns.release()
    if done.returncode:
        raise InputError("reading it crashed the parser, or took more memory than is allowed")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise InputError(reply["error"])
    return reply["result"]


def _inputs(file: Path) -> Any:
    from latency_tables.models.loading import MAX_MODEL_BYTES, checked_inputs

    return checked_inputs(mapped(file, MAX_MODEL_BYTES))


def _graph(file: Path, shapes: dict[str, list[int]], batch: int) -> Any:
    from latency_tables.models.loading import read_model

    try:
        return read_model(file, shapes, batch).plain()
    except InputError as error:
        raise InputError(str(error).removeprefix(f"{file}: ")) from None


def _blocks(file: Path, spec: dict[str, Any]) -> Any:
    from latency_tables.spaces.space import Space
    from latency_tables.tables.file import load_table, table_bytes

    return table_bytes(load_table(file).on(Space(spec))).decode()


def _main() -> None:
    task, file, arguments, limit = json.load(sys.stdin)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # parsers print as they like
    tasks: dict[str, Any] = {"inputs": _inputs, "graph": _graph, "blocks": _blocks}
    try:
        with memory_limit(limit):
            reply = json.dumps({"result": tasks[task](Path(file), **arguments)})
    except LatlabError as error:
        reply = json.dumps({"error": str(error)[:2000]})
    except MemoryError:
        reply = json.dumps(
            {"error": f"reading it took over the limit of {limit >> 20} MB of memory"}
        )
    except Exception as error:  # a file can be wrong in more ways than its parser checks
        reply = json.dumps({"error": f"it is damaged: {error!r}"[:2000]})
    print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _main()
