"""Runs the `latlab` command for tests: in this process where that will do, or else in its own."""

import importlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

from pfnas_client import cli

LATLAB = [sys.executable, "-m", "pfnas_client"]


def latlab(*arguments, status=0, **how):
    """Runs a command, asserts its status, and returns its `stdout` and `stderr`.

    `status` may be a tuple of those that are allowed. The command runs in this process, which
    spares the imports. Any option of `subprocess.run`, such as `env`, gives it one of its own.
    """
    if how:
        return latlab_process(*arguments, status=status, **how)
    words = list(map(str, arguments))
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        _forgetting_users_modules(),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        returned = cli.run(words)
    done = subprocess.CompletedProcess(words, returned, stdout.getvalue(), stderr.getvalue())
    return _checked(done, status)


def latlab_process(*arguments, status=0, **how):
    """Does what `latlab` does, in a process of its own."""
    command = [*LATLAB, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **how)
    return _checked(done, status)


def latlab_json(*arguments, **how):
    """Runs a command with --json, and returns the document that it printed."""
    return json.loads(latlab(*arguments, "--json", **how).stdout)


@contextmanager
def started(*arguments, program=LATLAB, **how):
    """Starts a command in its own process, and ends it afterwards."""
    # Under `nohup` the child would inherit an ignored SIGHUP, but it never inherits a handler.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    process = subprocess.Popen(
        [*program, *map(str, arguments)], stdout=subprocess.PIPE, text=True, **how
    )
    try:
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=60)


def until(condition, timeout_s=120):
    """Waits until a function returns something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        found = condition()
        if found:
            return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


def _checked(done, status):
    assert done.returncode in (status if isinstance(status, tuple) else [status]), done.stderr
    assert "Traceback" not in done.stderr
    return done


@contextmanager
def _forgetting_users_modules():
    """Lets the next command import a test's own files afresh, as a new process would."""
    known = set(sys.modules)
    temporary = tempfile.gettempdir() + os.sep + "pytest-"
    importlib.invalidate_caches()
    with mock.patch("sys.path", list(sys.path)), mock.patch("sys.dont_write_bytecode", True):
        try:
            yield
        finally:
            for name in set(sys.modules) - known:
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if str(file).startswith(temporary):
                    del sys.modules[name]
