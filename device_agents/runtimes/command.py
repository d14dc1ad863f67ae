"""Any program that takes a model file and prints timings."""

import hashlib
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from device_agents import host
from device_agents.runtimes.base import Runtime, Task
from device_agents.runtimes.benchmark_model import failure, is_transcript, read_transcript
from device_agents.settings import Settings
from latency_tables.base.identifiers import digest
from latency_tables.base.units import MS_PER_UNIT
from latency_tables.errors import InputError, MeasurementError
from latency_tables.protocol.messages import MAX_SAMPLES, Visit

_A_LINE_THAT_IS_A_TIME = (
    r"(?i)^[ \t]*([-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))[ \t]*(s|ms|us|µs|ns)?[ \t]*$"
)


class Command(Runtime):
    accepts = frozenset({"command", "model_format", "pattern"})

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        command = settings.command or ""
        if "{model}" not in command:
            raise InputError("--runtime command needs --command 'PROGRAM ... {model}'")
        if settings.threads != 1 and "{threads}" not in command:
            raise InputError("--threads has no effect unless --command contains {threads}")
        self.model_format = self.backend = settings.model_format or "onnx"
        if self.model_format == "tflite":
            self.refuse("fp16", "a TFLite file does not ask for it; set it in --command instead")
        try:
            self._words = shlex.split(command)
            self._pattern = re.compile(settings.pattern or _A_LINE_THAT_IS_A_TIME, re.MULTILINE)
        except (ValueError, re.error) as error:
            raise InputError(f"--command or --pattern cannot be read: {error}") from error
        if self._pattern.groups not in (1, 2):
            raise InputError(
                "--pattern needs a group for the number, and may have one for the unit"
            )
        if not shutil.which(self._words[0]):
            raise InputError(f"--command: there is no program {self._words[0]!r}")
        self.cores = host.claim_cores(settings.cores, 1)
        self.hardware = f"a program on {host.processor()}"
        # Hashed: an edited program is a new target, and a password in the command stays here.
        files = [Path(shutil.which(word) or word) for word in self._words if len(word) < 256]
        contents = [
            hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()
        ]
        self.version = digest([self._words, settings.pattern, contents])

    def visit(self, task: Task) -> Visit:
        if task.shapes:
            raise MeasurementError(
                "a command cannot be told a size; fix the model's open dimensions"
            )
        with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
            model = Path(folder) / f"model.{self.model_format}"
            model.write_bytes(self.model(task))
            values = {
                "model": model,
                "threads": self.settings.threads,
                "batch": self.settings.batch,
            }
            words = [
                re.sub(r"\{(model|threads|batch)\}", lambda name: str(values[name[1]]), word)
                for word in self._words
            ]
            done = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
        log = done.stdout + done.stderr
        if done.returncode:
            raise failure(f"the command ended with status {done.returncode}", log)
        if not self.settings.pattern and is_transcript(log):
            return Visit(summary=read_transcript(log).summary())
        try:
            samples = [
                float(found[1]) * MS_PER_UNIT[((*found.groups(), None)[1] or "ms").lower()]
                for found in self._pattern.finditer(log if self.settings.pattern else done.stdout)
            ]
            return Visit(samples_ms=samples[-MAX_SAMPLES:], conditions=dict(host.conditions()))
        except (ValueError, KeyError, TypeError):
            raise failure("the command did not print positive times, one a line", log) from None
