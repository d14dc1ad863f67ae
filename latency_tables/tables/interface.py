"""The one interface of a table, whether it holds blocks or kernels, and the one prediction type."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypedDict

from latency_tables.models.graph import ModelGraph, Shapes
from latency_tables.models.loading import ModelSource
from latency_tables.spaces.loading import SpaceLike
from latency_tables.spaces.space import ArchLike, Space
from latency_tables.tables.heading import Heading, TableSummary

if TYPE_CHECKING:
    from latency_tables.tables.block_table import Table


class KernelPrice(TypedDict):
    """One kernel of a model, and the names of the model's nodes that it stands for."""

    kernel: str
    nodes: list[str]
    shape: list[int]
    latency_ms: float


@dataclass(slots=True)
class Prediction:
    """The price of an arch or a model.

    `low_ms` and `high_ms` bound a 95% interval. They are None if the table has no intervals.
    """

    latency_ms: float
    low_ms: float | None
    high_ms: float | None
    table: str = field(repr=False)
    """The id of the table that the price comes from."""
    arch: str | None = field(default=None, repr=False)
    shapes: dict[str, list[int]] | None = field(default=None, repr=False)
    """The shape of each of a model's inputs."""
    kernels: list[KernelPrice] | None = field(default=None, repr=False)
    """A model's kernels, in running order."""

    source: ClassVar[str] = "table"

    def result(self) -> dict[str, Any]:
        """Returns the prediction as the command line and the server print it."""
        figures = {
            "latency_ms": self.latency_ms,
            "low_ms": self.low_ms,
            "high_ms": self.high_ms,
            "source": self.source,
            "table": self.table,
        }
        if self.arch is not None:
            return {"arch": self.arch} | figures
        return figures | {"shapes": self.shapes, "kernels": self.kernels}


class Bar(NamedTuple):
    """One bar of a chart, with the range of the values that it stands for."""

    name: str
    low: float
    mean: float
    high: float


class Chart(NamedTuple):
    """A bar chart of what a table holds."""

    title: str
    unit: str
    bars: list[Bar]


class CheckNet(NamedTuple):
    """A net that shows, when it is measured again, whether a table still holds."""

    label: str
    """An arch of the table's own space, or else just a name for `model`."""
    prediction: Prediction
    macs: int
    model: bytes | None = None


class LatencyTable(ABC):
    """Milliseconds on one target. `load_table` returns one of its two kinds.

    A `Table` prices the archs of one space. A `KernelTable` prices model files, and the archs of
    any space. Code that works with either kind needs only what is declared here.
    """

    model_name: ClassVar[str]
    """How the file's "model" key names this kind."""

    own_space: Space | None = None
    """The one space that the table prices, if it is limited to one."""

    def __init__(self, heading: Heading, body: object) -> None:
        self.heading = heading
        self.body = body
        self.id = heading.id
        self.target = heading.target
        self.source = heading.source
        self.error = heading.error

    @abstractmethod
    def with_heading(self, heading: Heading) -> "LatencyTable":
        """Returns the same prices under another heading."""

    @abstractmethod
    def summary(self) -> TableSummary:
        """Returns what listings show of the table."""

    @abstractmethod
    def on(self, space: SpaceLike | None = None) -> "Table":
        """Returns a block table for a space, by default the table's own, or raises InputError."""

    @abstractmethod
    def predict_archs(
        self,
        archs: Iterable[ArchLike],
        space: Space | None = None,
        places: Iterable[str] | None = None,
    ) -> list[Prediction]:
        """Prices archs of a space, by default the table's own, at whatever resolutions they have.

        An error names the arch by its entry in `places`, or else by its position.
        """

    @abstractmethod
    def predict_model(
        self, model: ModelSource | ModelGraph, shapes: Shapes | None = None
    ) -> Prediction:
        """Prices a model file. `shapes` settle its open dimensions, by input name."""

    @abstractmethod
    def nets_to_check(self) -> list[CheckNet]:
        """Returns about a dozen nets that the table prices."""

    @abstractmethod
    def chart(self) -> Chart:
        """Returns an overview of the table's rows."""

    def _summary(self, **contents: Any) -> TableSummary:
        """Returns a summary from the heading and the fields that depend on the kind of table."""
        return TableSummary(
            id=self.id,
            created=self.heading.created,
            device=self.target.device if self.target else None,
            target=self.target,
            source=self.source,
            error=self.error,
            **contents,
        )
