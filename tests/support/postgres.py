"""Runs a throwaway PostgreSQL on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def free_port():
    """Returns a port on loopback that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    """A server with its data in a folder. It can be killed and started again."""

    def __init__(self, programs, folder):
        self._programs, self._data, self.port = programs, folder / "data", free_port()
        self.password = secrets.token_hex(12)
        (folder / "password").write_text(self.password)
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        init = [programs / "initdb", self._data, "-U", "latlab", "-E", "UTF8", "--no-sync"]
        init += ["-A", "scram-sha-256", f"--pwfile={folder / 'password'}"]
        subprocess.run(init, user=self._user, cwd=folder, check=True, capture_output=True)

    def url(self, name):
        return f"postgresql://latlab:{self.password}@127.0.0.1:{self.port}/{name}"

    def start(self):
        """Starts the server, and returns once it accepts connections."""
        import psycopg

        command = [self._programs / "postgres", "-D", self._data, "-p", str(self.port)]
        command += ["-h", "127.0.0.1", "-k", ""]
        self._process = None
        for _ in range(600):
            # After a kill, it refuses to start until the old processes have gone.
            if self._process is None or self._process.poll() is not None:
                self._process = psutil.Popen(
                    command, user=self._user, cwd=self._data, stderr=subprocess.DEVNULL
                )
            with suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
                return
            time.sleep(0.1)
        raise RuntimeError("PostgreSQL did not start")

    def kill(self):
        """Ends all of the server's processes at once, as a power cut would."""
        self._process.suspend()
        for process in [*self._process.children(), self._process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def stop(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self, name=None):
        """Makes an empty database, and returns its URL."""
        import psycopg

        name = name or f"t{secrets.token_hex(6)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextmanager
def postgres_server():
    """Runs a server for as long as the block does. It gives None if PostgreSQL is not installed."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if found is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(found).resolve().parent, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
