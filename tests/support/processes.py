"""The `latlab` command, as users run it."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

LATLAB = [sys.executable, "-m", "pfnas_client"]


def latlab(*arguments, status=0, **how):
    done = subprocess.run(
        [*LATLAB, *map(str, arguments)], capture_output=True, text=True, timeout=600, **how
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def latlab_json(*arguments, **how):
    return json.loads(latlab(*arguments, "--json", **how).stdout)


@contextmanager
def started(*arguments, program=LATLAB, **how):
    process = subprocess.Popen(
        [*program, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **how
    )
    try:
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=60)


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found
