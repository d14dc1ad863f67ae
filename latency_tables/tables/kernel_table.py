"""A kernel table: the latency of any model, as the sum of the kernels that the target will run."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.base.identifiers import KERNEL_TABLE_NAME
from latency_tables.errors import InputError, NotCoveredError
from latency_tables.kernels.features import MACS
from latency_tables.kernels.fusion import Rules
from latency_tables.kernels.pricing import KernelRows, Pricer, is_beyond_cover, name_missing
from latency_tables.lowering.model_file import model_bytes
from latency_tables.models.graph import ModelGraph, Shapes
from latency_tables.models.loading import ModelSource, is_model_path, read_model
from latency_tables.network.graph import Network
from latency_tables.protocol.target import Target
from latency_tables.spaces.loading import SpaceLike, get_space
from latency_tables.spaces.space import Arch, ArchLike, Space
from latency_tables.tables.block_table import Table
from latency_tables.tables.derived import derive_block_table
from latency_tables.tables.heading import Heading, TableSummary
from latency_tables.tables.interface import (
    Bar,
    Chart,
    CheckNet,
    KernelPrice,
    LatencyTable,
    Prediction,
)

Subject = ModelSource | ModelGraph | Arch

_DERIVED_TABLES_KEPT = 16
_MISSING_KERNELS_NAMED = 40
_FAMILIES_CHARTED = 24


class KernelTable(LatencyTable):
    """Prices model files and, through `on`, the archs of any space."""

    model_name = "kernels"
    body: KernelRows
    target: Target

    def __init__(self, heading: Heading, body: KernelRows) -> None:
        if not (heading.target and heading.error and heading.interval):
            raise ValueError("a kernel table has a target, an error and an interval")
        super().__init__(heading, body)
        self.format = body.model_format
        rules = Rules(body.rules, body.exceptions)
        rules.check()
        self.pricer = Pricer(rules, body.rows)
        self._interval = heading.interval
        self._derived: dict[tuple[str, str, tuple[int, ...]], Table] = {}

    @classmethod
    def new(cls, heading: Heading, body: KernelRows) -> "KernelTable":
        """Makes a table that has no id yet."""
        return cls(heading.identified(body), body)

    def __repr__(self) -> str:
        return f"KernelTable({self.id!r}, {self.format!r})"

    def with_heading(self, heading: Heading) -> "KernelTable":
        return KernelTable(heading, self.body)

    def summary(self) -> TableSummary:
        return self._summary(space=KERNEL_TABLE_NAME, rows=len(self.body.rows))

    def on(self, space: SpaceLike | None = None) -> Table:
        wanted = _require_space(space)
        key = wanted.name, wanted.key, wanted.resolutions
        table = self._derived.get(key)
        if table is None:
            table = derive_block_table(self.heading, self.pricer, self.format, wanted)
            # The dict is replaced rather than changed, so that threads may share this table.
            self._derived = dict([*self._derived.items(), (key, table)][-_DERIVED_TABLES_KEPT:])
        return table

    def predict(self, model: Subject, shapes: Shapes | None = None) -> Prediction:
        """Prices a model file, or an `Arch`, which knows its own space."""
        if isinstance(model, Arch):
            return self.predict_archs([model], model.space)[0]
        is_arch_text = isinstance(model, str) and not is_model_path(model) and _is_arch_like(model)
        if is_arch_text or isinstance(model, dict):
            raise InputError("an arch needs its space: use table.on(space).predict(arch)")
        return self.predict_model(model, shapes)

    def __call__(self, model: Subject) -> float:
        """Returns the milliseconds of a model file or an `Arch`."""
        return self.predict(model).latency_ms

    def predict_many(self, models: Iterable[Subject]) -> Floats:
        """Returns the milliseconds of each model file or `Arch`."""
        return np.array([self(model) for model in models])

    def predict_archs(
        self,
        archs: Iterable[ArchLike],
        space: Space | None = None,
        places: Iterable[str] | None = None,
    ) -> list[Prediction]:
        wanted = _require_space(space)
        encoded = wanted.encode(archs, places)
        predictions: dict[int, Prediction] = {}
        for resolution in np.unique(encoded[:, -1]).tolist():
            positions = np.flatnonzero(encoded[:, -1] == resolution)
            found = self.on(wanted.at([resolution])).predict_archs(encoded[positions])
            predictions.update(zip(positions.tolist(), found, strict=True))
        return [predictions[position] for position in range(len(encoded))]

    def predict_model(
        self, model: ModelSource | ModelGraph, shapes: Shapes | None = None
    ) -> Prediction:
        graph = self.read(model, shapes)
        kernels, described = self.pricer.kernels(graph)
        priced = self.pricer.price(described)
        if priced.missing:
            raise _not_covered(name_missing(graph, kernels, priced.missing))
        if not kernels:
            raise NotCoveredError("this model computes nothing from its inputs")
        self._require_within_limits(graph, float(described.features[:, MACS].sum()))
        total_ms = float(priced.ms.sum())
        factor = float(self._interval.factor((priced.doubt_ms(described) / total_ms) ** 2))
        prices = [
            KernelPrice(
                kernel=kernel.name,
                nodes=[graph.nodes[at].name for at in sorted(kernel.nodes)],
                shape=list(graph.tensors[kernel.result(graph)].shape or ()),
                latency_ms=ms,
            )
            for kernel, ms in zip(kernels, priced.ms.tolist(), strict=True)
        ]
        low_ms, high_ms = total_ms / factor, total_ms * factor
        return Prediction(
            total_ms, low_ms, high_ms, self.id, shapes=graph.input_shapes, kernels=prices
        )

    def read(self, model: ModelSource | ModelGraph, shapes: Shapes | None = None) -> ModelGraph:
        """Returns a model's graph, if it is in the format that the table's target runs."""
        batch = self.target.batch
        graph = model if isinstance(model, ModelGraph) else read_model(model, shapes, batch)
        if graph.format != self.format:
            raise InputError(
                f"this table is of {self.target.runtime}, which runs {self.format} files, "
                f"and the model is {graph.format}"
            )
        return graph

    def missing(self, model: ModelSource | ModelGraph, shapes: Shapes | None = None) -> list[str]:
        """Names the kernels that --cover would add for a model."""
        return self.pricer.missing(self.read(model, shapes))

    def nets_to_check(self) -> list[CheckNet]:
        """Returns those of the table's reference nets that it prices, as model files."""
        nets = []
        for reference in self.heading.references:
            network = Network.read(reference.network or [])
            model = model_bytes(network, self.format, self.target.batch, self.target.precision)
            with suppress(NotCoveredError):
                prediction = self.predict_model(model)
                nets.append(CheckNet(reference.arch, prediction, network.counts.macs, model))
        if not nets:
            raise InputError("this table prices none of its reference nets")
        return nets

    def chart(self) -> Chart:
        """Returns how many kernels of the commonest families were measured."""
        counts = sorted(((row["measured"], row["kernel"]) for row in self.body.rows), reverse=True)
        bars = [Bar(family, count, count, count) for count, family in counts[:_FAMILIES_CHARTED]]
        return Chart("Kernels measured, by family", "kernels", bars)

    def _require_within_limits(self, graph: ModelGraph, macs: float) -> None:
        weights = sum(tensor.size for tensor in graph.tensors if tensor.constant)
        sizes = {"params": weights, "macs": macs / self.target.batch}
        for limit in self.heading.size_limits:
            size = sizes.get(limit.measure, 0)
            if size > limit.largest:
                raise NotCoveredError(f"this model has no price: {limit.describe(size)}")


def _require_space(space: SpaceLike | None) -> Space:
    if space is None:
        raise InputError("this is a kernel table, so name the arch's space (--space, or `space`)")
    return get_space(space)


def _is_arch_like(text: str) -> bool:
    return "," in text or "@" in text


def _not_covered(missing: list[str]) -> NotCoveredError:
    """Lists the kernels that have no price, and says what to do about them."""
    named = missing[:_MISSING_KERNELS_NAMED]
    if len(missing) > len(named):
        named.append(f"and {len(missing) - len(named)} more")
    advice = "`latlab build ops --cover MODEL -o TABLE` measures what is missing"
    if any(map(is_beyond_cover, missing)):
        advice = "Measure the model with `latlab bench`"
    return NotCoveredError(f"this table cannot price {'; '.join(named)}. {advice}")
