"""What agents and the server say to each other."""

from statistics import median
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from latency_tables.base.identifiers import NAME
from latency_tables.protocol.target import Precision, Statistic, Target

PROTOCOL = 2
MAX_LEASE_ITEMS = 256
MAX_SAMPLES = 10_000
MAX_LOG_CHARS = 8_000
MAX_WAIT_S = 600.0
MAX_KERNELS = 50_000

DeviceName = Annotated[str, StringConstraints(pattern=NAME)]
Text = Annotated[str, StringConstraints(max_length=256, pattern=r"^[^\x00-\x1f]*$")]
Log = Annotated[str, StringConstraints(max_length=MAX_LOG_CHARS, pattern=r"^[^\x00]*$")]
Milliseconds = Annotated[float, Field(gt=0, lt=1e8)]
Seconds = Annotated[float, Field(ge=0, lt=1e8)]
RowId = Annotated[int, Field(ge=0, lt=2**62)]
Readings = Annotated[dict[Text, bool | int | float | Text], Field(max_length=64)]
ModelId = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]  # the SHA-256 of the file
Dims = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=16)]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Summary(Message):
    """All that some tools give: one named statistic of the runs."""

    statistic: Statistic
    value_ms: Milliseconds
    runs: int | None = Field(None, ge=1, le=10**9)


class KernelTime(Message):
    """One kernel that really ran. A change of memory layout stands for no node."""

    kernel: str
    nodes: list[str]
    shape: Dims
    ms: float = Field(ge=0, lt=1e8)
    # Whether its tensors are in a layout of the runtime's own, such as onnxruntime's NCHWc.
    reads_blocked: bool = False
    writes_blocked: bool = False


class Visit(Message):
    """One measurement: raw timings or a summary, and the conditions at the time."""

    samples_ms: list[Milliseconds] = Field(default=[], max_length=MAX_SAMPLES)
    summary: Summary | None = None
    crowded: bool = False  # the core stayed slowed by a neighbour, so other visits count first
    conditions: Readings = {}
    # Taken in runs of their own, since watching kernels slows them.
    kernels: Annotated[list[KernelTime], Field(max_length=MAX_KERNELS)] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.samples_ms) == bool(self.summary):
            raise ValueError("a visit has either samples or a summary")
        return self

    @property
    def statistic(self) -> Statistic:
        return self.summary.statistic if self.summary else "median"

    @property
    def latency_ms(self) -> float:
        return self.summary.value_ms if self.summary else median(self.samples_ms)


class Registration(Message):
    protocol: int
    target: Target

    @model_validator(mode="before")
    @classmethod
    def _speaks_our_protocol(cls, given: Any) -> Any:
        # Checked first: another version's target may not parse at all.
        if isinstance(given, dict) and (theirs := given.get("protocol", PROTOCOL)) != PROTOCOL:
            raise ValueError(
                f"the agent speaks protocol {str(theirs)[:20]} and the server {PROTOCOL}; "
                "install the same latlab on both"
            )
        return given


class LeaseRequest(Message):
    target: Text
    job: Text | None = None  # take work of this job only
    max_items: int = Field(1, ge=1, le=MAX_LEASE_ITEMS)
    wait_s: float = Field(0, ge=0, le=MAX_WAIT_S)


class Upload(Message):
    """A user's model, which travels as a file."""

    id: ModelId
    shapes: dict[str, Dims]  # of every input, in order; empty if the file leaves none open


class NetworkItem(Message):
    """One visit to a network, which travels as a description."""

    kind: Literal["network"] = "network"
    id: RowId
    network: list[dict[str, Any]]
    inner: bool = False  # A lone block is timed as it would sit inside a network.
    by_kernel: bool = False


class ModelItem(Message):
    """One visit to a user's model, which the agent downloads."""

    kind: Literal["model"] = "model"
    id: RowId
    model: Upload
    by_kernel: bool = False


Item = Annotated[NetworkItem | ModelItem, Field(discriminator="kind")]


class Lease(Message):
    token: Text
    lease_s: float
    items: list[Item]


class Outcome(Message):
    item: RowId
    visit: Visit | None = None
    error: Annotated[Log, Field(min_length=1)] | None = None
    cost_s: Seconds = 0  # device time, loading included
    age_s: Seconds = 0  # how long ago it finished, so that only the server's clock is trusted

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if (self.visit is None) == (self.error is None):
            raise ValueError("an outcome has either a visit or an error")
        return self


class Report(Message):
    """Ends a lease. Items with no outcome go back to the queue."""

    outcomes: list[Outcome] = Field(max_length=MAX_LEASE_ITEMS)
    waiting_for: Log | None = None  # why the device cannot measure now


class ModelRequest(Message):
    """From an agent that can run a format but has no package that writes it."""

    format: Text
    network: list[dict[str, Any]] = Field(min_length=1, max_length=1000)
    inner: bool = False
    batch: int = Field(1, ge=1, le=4096)
    precision: Precision = "fp32"
