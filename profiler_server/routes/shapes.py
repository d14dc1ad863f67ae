"""The bodies that clients send and get, as the OpenAPI document shows them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from latency_tables.models.graph import read_shapes
from latency_tables.protocol.messages import Message, ModelId, Text

MAX_BENCHMARK_ARCHS = 20_000
MAX_LATENCY_ARCHS = 100_000
MAX_COVERED = 32
MAX_SECONDS = 86_400

Arch = Annotated[
    Any, Field(description="Text, or an OFA dict", json_schema_extra={"type": ["string", "object"]})
]
SpaceGiven = Annotated[Text | dict[str, Any], Field(description="A name, or a description")]
Shapes = Annotated[
    dict[Text, Annotated[list[Annotated[int, Field(ge=1, lt=2**31)]], Field(max_length=16)]],
    BeforeValidator(lambda given: read_shapes(given.split()) if isinstance(given, str) else given),
    Field(max_length=256, description="By input, where a model leaves dimensions open"),
]


class OnTarget(Message):
    device: Text | None = Field(None, description="May be left out when only one fits")
    target: Text | Annotated[dict[Text, Any], Field(max_length=16)] | None = Field(
        None, description="An id or some settings. By default, what the device's agent runs now"
    )


class WithModel(Message):
    model: ModelId = Field(description="From PUT /models")
    shapes: Shapes = Field({})


class WithArchs(OnTarget):
    arch: Arch = None
    archs: list[Arch] | None = Field(None, max_length=MAX_LATENCY_ARCHS)
    model: ModelId | None = Field(None, description="From PUT /models; in a form, the file itself")
    shapes: Shapes = Field({})

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if [self.arch, self.archs, self.model].count(None) != 2:
            raise ValueError("give one of arch, archs and model")
        if self.shapes and not self.model:
            raise ValueError("shapes are for a model")
        return self

    def listed(self) -> list[Any]:
        return [self.arch] if self.archs is None else self.archs


class BenchmarkRequest(WithArchs):
    space: SpaceGiven | None = None
    archs: list[Arch] | None = Field(None, min_length=1, max_length=MAX_BENCHMARK_ARCHS)
    visits: int = Field(5, ge=1, le=100, description="Separate loads and timings of each arch")
    fresh: bool = Field(False, description="Measure even if a result is stored")
    per_op: bool = Field(False, description="Also time each kernel, in visits of their own")

    @model_validator(mode="after")
    def _has_its_space(self) -> Self:
        if (self.space is None) == (self.model is None):
            raise ValueError("space: an arch needs one, and a model has none")
        return self


class LatencyRequest(WithArchs):
    space: SpaceGiven | None = None
    table: Text | None = Field(None, description="Pins one table by id")


class BuildRequest(OnTarget):
    space: SpaceGiven = Field(description='Or "ops", for a kernel table')
    resolutions: list[int] | None = Field(None, max_length=1024)
    seconds: float | None = Field(None, gt=0, le=MAX_SECONDS, description="Device time to spend")
    cover: list[WithModel] = Field(
        [], max_length=MAX_COVERED, description="Models that ops must price"
    )
    extends: Text | None = Field(None, description="The table to add to; by default the latest")
    fresh: bool = Field(False, description="Borrow nothing from earlier measurements")
    dry_run: bool = Field(False, description="Only say what would be measured")


class ImportRequest(Message):
    space: SpaceGiven
    files: dict[Text, str] = Field(min_length=1, max_length=64, description="YAML text by name")
    resolutions: list[int] | None = Field(None, max_length=1024)


class KernelView(BaseModel):
    kernel: str
    nodes: list[str]
    shape: list[int]
    latency_ms: float = Field(description="Its share of the total")
    profiled_ms: float | None = None


class ModelView(BaseModel):
    id: str
    format: Literal["onnx", "tflite"]
    bytes: int
    inputs: dict[str, list[int | str] | None]


class PlannedRow(BaseModel):
    row: str = Field(description="A block, or a kernel that a model to cover needs")
    new: bool = Field(description="Whether it has to be timed")


class Plan(BaseModel):
    space: str
    device: str
    target: str
    rows: list[PlannedRow]
    seconds: float = Field(description="The device's time. Without visit_s, it is only the least")
    least_visits: int = Field(description="The build makes this many visits, however slow they are")
    visit_s: float | None = Field(description="What a visit to a whole net has cost on this target")
    extends: str | None = None


class Latency(BaseModel):
    arch: str | None = None
    model: str | None = None
    shapes: dict[str, list[int]] | None = None
    kernels: list[KernelView] | None = None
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
