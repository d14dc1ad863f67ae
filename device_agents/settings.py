"""How an agent is told to measure. Only its own command line sets this, never a server."""

from typing import Any, Literal

from pydantic import Field, ValidationError

from latency_tables.errors import InputError
from latency_tables.protocol.messages import DeviceName, Message
from latency_tables.protocol.target import Precision

_NAMES = "a name has up to 64 letters, digits, `.`, `_` or `-`, and starts with a letter or digit"


class Settings(Message):
    name: DeviceName = "local"
    runtime: str = "onnxruntime"
    threads: int = Field(1, ge=1, le=1024)
    batch: int = Field(1, ge=1, le=4096)
    precision: Precision = "fp32"
    cores: list[int] | None = Field(None, min_length=1)
    timeout: float = Field(120, gt=0, le=86_400)  # seconds for one visit
    # The rest belong to some runtimes only, and the others refuse them.
    provider: str | None = None
    cuda_graph: bool = False
    tf32: bool = False
    delegate: Literal["xnnpack", "gpu", "nnapi", "none"] | None = None
    adb: str | None = None
    benchmark_model: str | None = None
    max_temperature: float | None = None
    command: str | None = None
    model_format: Literal["onnx", "tflite"] | None = None
    pattern: str | None = None

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """From options that are None where the user said nothing."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            option = str(first["loc"][0]).replace("_", "-")
            problem = _NAMES if option == "name" else first["msg"]
            raise InputError(f"--{option} {first['input']}: {problem}") from None

    def special(self) -> set[str]:
        """The runtime-specific settings that are in use."""
        common = {"name", "runtime", "threads", "batch", "precision", "cores", "timeout"}
        return set(self.model_dump(exclude_defaults=True)) - common
