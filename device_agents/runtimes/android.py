"""TFLite on an Android phone: push the model over adb and run `benchmark_model` on it."""

import gzip
import hashlib
import shlex
import subprocess
import tempfile
from pathlib import Path

from device_agents.runtimes import phone_state
from device_agents.runtimes.adb import Adb
from device_agents.runtimes.base import Runtime, Task
from device_agents.runtimes.benchmark_model import failure, read_transcript
from device_agents.settings import Settings
from latency_tables.errors import DeviceUnavailableError, InputError, MeasurementError
from latency_tables.protocol.messages import Readings, Visit

FOLDER = "/data/local/tmp/latlab"
# A run outlives the adb client that started it, so each command first ends any that is left.
_END_STRAY_RUN = (
    'p=$(cat pid 2>/dev/null) && grep -q benchmark_model "/proc/$p/cmdline" 2>/dev/null '
    '&& kill -9 "$p"; rm -f pid'
)
# A phone needs a moment of load before its governor raises the clock.
_EFFORT = {"warmup_runs": 2, "warmup_min_secs": 0.1, "num_runs": 5, "min_secs": 0.03}


class Android(Runtime):
    accepts = frozenset({"adb", "benchmark_model", "delegate", "max_temperature"})
    model_format = "tflite"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.backend = settings.delegate or "xnnpack"
        if self.backend in ("xnnpack", "none"):
            self.refuse("fp16", "it needs --delegate gpu or nnapi")
        if self.backend == "gpu":
            self.refuse("int8", "the GPU delegate would compute it in floating point")
        if not settings.benchmark_model or not Path(settings.benchmark_model).is_file():
            raise InputError(
                "--adb needs --benchmark-model FILE, TFLite's benchmark program built for the "
                "phone; docs/android.md says where to get it"
            )
        self._binary = Path(settings.benchmark_model)
        sha256 = hashlib.sha256(self._binary.read_bytes()).hexdigest()
        self._program = f"./benchmark_model-{sha256[:12]}"
        self._compiled_model = False

        self._adb = Adb(str(settings.adb))
        self._adb.require_device()
        serial, self.hardware, system = (
            self._adb.shell(f"getprop {name}").output.strip()
            for name in ("ro.serialno", "ro.product.model", "ro.build.fingerprint")
        )
        self.machine = f"phone {serial or settings.adb}"  # the same over USB and over Wi-Fi
        self.version = f"benchmark_model {sha256[:12]}"
        self.details = {"benchmark_model_sha256": sha256, "android": system}
        if settings.cores and settings.threads > len(set(settings.cores)):
            raise InputError(f"--threads {settings.threads} is more than --cores allows")

    def probe(self, task: Task) -> None:
        self._adb.shell(f"mkdir -p {FOLDER}; cd {FOLDER} && {{ {_END_STRAY_RUN}; }}")
        self._adb.push(self._binary, f"{FOLDER}/{self._program}", self.settings.timeout)
        usage = self._adb.shell(
            f"cd {FOLDER} && chmod 755 {self._program} && {self._program} --help"
        )
        if "--graph" not in usage.output:
            raise failure(f"{self._binary} does not run on the {self.hardware}", usage.output)
        self._compiled_model = "--use_cpu" in usage.output
        if self._compiled_model and self.backend != "xnnpack":
            raise InputError(f"--delegate {self.backend} needs the classic benchmark_model")
        self.statistic = self._measure(task).statistic

    def visit(self, task: Task) -> Visit:
        before = self._cool_state()
        visit = self._measure(task)
        return visit.model_copy(update={"conditions": visit.conditions | before})

    def _cool_state(self) -> Readings:
        state = phone_state.read_state(self._adb.shell(phone_state.SCRIPT).output)
        limit = self.settings.max_temperature or phone_state.DEFAULT_MAX_CELSIUS
        if cause := phone_state.too_hot(state, limit):
            raise DeviceUnavailableError(cause)
        return state

    def _command(self, task: Task) -> list[str]:
        half = self.settings.precision == "fp16"
        backends: dict[str, dict[str, object]] = {
            "xnnpack": {"use_cpu" if self._compiled_model else "use_xnnpack": True},
            "none": {"use_xnnpack": False},  # left out, it would be on
            "gpu": {"use_gpu": True, "gpu_precision_loss_allowed": half},
            "nnapi": {"use_nnapi": True, "nnapi_allow_fp16": half, "disable_nnapi_cpu": True},
        }
        flags = {"graph": "model.tflite", "num_threads": self.settings.threads} | _EFFORT
        words = [f"--{k}={str(v).lower()}" for k, v in (flags | backends[self.backend]).items()]
        if task.shapes and not self._compiled_model:
            sizes = (",".join(map(str, dims)) for dims in task.shapes.values())
            words += [
                f"--input_layer={','.join(task.shapes)}",
                f"--input_layer_shape={':'.join(sizes)}",
            ]
        elif task.shapes:
            raise MeasurementError("an open dimension needs the classic benchmark_model")
        mask = sum(1 << core for core in set(self.cores or ()))
        return [
            *(["taskset", f"{mask:x}"] if mask else []),
            self._program,
            *words,
        ]

    def _measure(self, task: Task) -> Visit:
        timeout_s = self.settings.timeout * 0.8  # leaves time to clean up before the agent's own
        with tempfile.TemporaryDirectory(prefix="latlab-") as folder:
            packed = Path(folder) / "model.tflite.gz"
            packed.write_bytes(gzip.compress(self.model(task), compresslevel=4))
            self._adb.push(packed, f"{FOLDER}/{packed.name}", timeout_s)
        run = shlex.quote(f"echo $$ > pid; exec {shlex.join(self._command(task))}")
        script = (
            f"cd {FOLDER} || exit; {_END_STRAY_RUN}; "
            f"gzip -dc model.tflite.gz > model.tflite && sh -c {run}; "
            "s=$?; rm -f pid model.tflite model.tflite.gz; exit $s"
        )
        try:
            status, log = self._adb.shell(script, timeout_s)
        except subprocess.TimeoutExpired:
            self._adb.shell(f"cd {FOLDER} && {{ {_END_STRAY_RUN}; }}")
            raise MeasurementError(f"benchmark_model gave no result in {timeout_s:g} s") from None
        if status:
            raise failure(f"exit status {status}" if status > 0 else "the output was cut", log)
        delegate = None if self.backend == "none" else self.backend
        transcript = read_transcript(log, delegate)
        conditions: Readings = (
            {"fully_delegated": transcript.delegated[delegate]} if delegate else {}
        )
        return Visit(summary=transcript.summary(), conditions=conditions)
