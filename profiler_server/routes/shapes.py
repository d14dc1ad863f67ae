"""The bodies that clients send and get, as the OpenAPI document shows them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from latency_tables.wire import Message, Text

MAX_BENCHMARK_ARCHS = 20_000
MAX_LATENCY_ARCHS = 100_000
MAX_SECONDS = 86_400

Arch = Annotated[
    Any, Field(description="Text, or an OFA dict", json_schema_extra={"type": ["string", "object"]})
]


class OnTarget(Message):
    device: Text | None = Field(None, description="May be left out when only one fits")
    target: Text | Annotated[dict[Text, Any], Field(max_length=16)] | None = Field(
        None, description="An id or some settings. By default, what the device's agent runs now"
    )


class WithArchs(OnTarget):
    arch: Arch = None
    archs: list[Arch] | None = Field(None, max_length=MAX_LATENCY_ARCHS)

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if (self.arch is None) == (self.archs is None):
            raise ValueError("give either arch or archs")
        return self

    def listed(self) -> list[Any]:
        return [self.arch] if self.archs is None else self.archs


class BenchmarkRequest(WithArchs):
    space: Text
    archs: list[Arch] | None = Field(None, min_length=1, max_length=MAX_BENCHMARK_ARCHS)
    visits: int = Field(5, ge=1, le=100, description="Separate loads and timings of each arch")
    fresh: bool = Field(False, description="Measure even if a result is stored")


class LatencyRequest(WithArchs):
    space: Text | None = None
    table: Text | None = Field(None, description="Pins one table by id")


class BuildRequest(OnTarget):
    space: Text
    resolutions: list[int] | None = Field(None, max_length=1024)
    seconds: float | None = Field(None, gt=0, le=MAX_SECONDS, description="Device time to spend")


class ImportRequest(Message):
    space: Text
    files: dict[Text, str] = Field(min_length=1, max_length=64, description="YAML text by name")
    resolutions: list[int] | None = Field(None, max_length=1024)


class Latency(BaseModel):
    arch: str
    latency_ms: float | None = Field(description="Null only beside an error")
    low_ms: float | None = Field(description="With high_ms, a 95% interval; null if unknown")
    high_ms: float | None
    source: Literal["measured", "table"]
    table: str | None = None
    visits: int | None = None
    cached: bool | None = None
    age_s: float | None = None
    error: str | None = None


class Latencies(BaseModel):
    results: list[Latency]


class JobView(BaseModel):
    id: str
    kind: Literal["benchmark", "table"]
    status: Literal["queued", "running", "done", "failed", "cancelled"]
    device: str
    target: str
    space: str
    done: int = Field(description="Visits so far")
    total: int = Field(description="Visits planned so far")
    spent_s: float
    budget_s: float | None
    waiting_for: str | None
    error: str | None
    resumed: bool | None = None
    results: list[Latency] | None = None
    table: str | None = None


class TableView(BaseModel):
    id: str
    space: str
    resolutions: list[int]
    device: str | None
    target_id: str | None
    target: dict[str, Any] | None
    created: str
    rows: int
    missing_rows: int
    formats: list[str]
    source: dict[str, Any]
    error: dict[str, Any] | None = Field(description="Null for a table that was never validated")


class DeviceView(BaseModel):
    name: str
    state: Literal["idle", "busy", "waiting", "offline"]
    waiting_for: str | None
    seen_s_ago: float
    open_jobs: int
    open_visits: int
    target_id: str
    target: dict[str, Any]
    other_targets: dict[str, dict[str, Any]]


class SpaceView(BaseModel):
    name: str
    description: str
    resolutions: list[int]
    choices: dict[str, dict[str, Any]]
    example: str


class Problem(BaseModel):
    detail: str
