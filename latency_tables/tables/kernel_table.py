"""A kernel table: the latency of any model as the sum of the kernels that the target will run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, NotCoveredError
from latency_tables.kernels import OPS
from latency_tables.kernels.costs import WORK_REACH, Cost
from latency_tables.kernels.features import FEATURES, LIMITED, WORK, Described, describe
from latency_tables.kernels.fusion import Kernel, Rules, fuse
from latency_tables.models.graph import ModelGraph, Shapes
from latency_tables.models.loading import ModelSource, is_model_path, read_model
from latency_tables.spaces.space import Arch, Space
from latency_tables.tables.block_table import Prediction, Table, heading

_SPACES_KEPT = 16


class Priced(NamedTuple):
    ms: Floats  # NaN where there is no price
    sd: Floats  # relative
    missing: dict[int, str]  # why, by kernel

    def doubt_ms(self, kernels: Described) -> float:
        """One standard deviation of the sum. Equal kernels are wrong in the same way."""
        groups = np.unique(kernels.features[:, WORK], return_inverse=True)[1]
        return float(np.linalg.norm(np.bincount(groups, self.ms * self.sd)))


@dataclass(frozen=True)
class ModelPrediction:
    """`kernels` are in running order, each with `kernel`, `nodes`, `shape` and `latency_ms`."""

    latency_ms: float
    low_ms: float
    high_ms: float
    shapes: dict[str, list[int]]
    table: str
    kernels: list[dict[str, Any]]
    source = "table"

    def result(self) -> dict[str, Any]:
        return vars(self) | {"source": self.source}

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("latency_ms", "low_ms", "high_ms"))
        return f"ModelPrediction({', '.join(fields)})"


class Pricer:
    """The part of a kernel table that gives milliseconds."""

    def __init__(self, rules: Rules, rows: list[dict[str, Any]]) -> None:
        self.rules = rules
        self._costs: dict[str, list[Cost]] = defaultdict(list)
        for cost in map(Cost, rows):
            cost.check()
            self._costs[cost.row["kernel"]].append(cost)

    def kernels(self, graph: ModelGraph) -> tuple[list[Kernel], Described]:
        kernels = fuse(graph, self.rules.fate)[0]
        return kernels, describe(graph, kernels)

    def price(self, kernels: Described, room: float = 1) -> Priced:
        """A kernel is missing unless one with `room` times its work would have a price too."""
        features, missing = kernels.features, {}
        ms, sd = np.full((2, len(features)), np.nan)
        by_family = defaultdict(list)
        for at, family in enumerate(kernels.families):
            if np.isnan(features[at, 0]):
                missing[at] = f"{family} on a shape that only running the model shows"
            else:
                by_family[family].append(at)
        for family, listed in by_family.items():
            left, why = np.array(listed), [family] * len(listed)
            for cost in self._costs.get(family, ()):
                excess = cost.excess(features[left], room)
                fits = left[~excess.any(axis=1)]
                ms[fits], sd[fits] = cost.ms(features[fits]), cost.row["sd"]
                left, columns = left[excess.any(axis=1)], excess[excess.any(axis=1)].argmax(axis=1)
                why = [
                    f"{family} with {FEATURES[LIMITED][c]} {features[at, LIMITED][c]:,.0f}"
                    for at, c in zip(left, columns, strict=True)
                ]
            missing |= dict(zip(left.tolist(), why, strict=True))
        return Priced(ms, sd, missing)


class KernelTable:
    """Made by `load_table`. It prices model files, and through `on` the archs of any space."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        self.id: str = document["id"]
        self.target: dict[str, Any] = document["target"]
        self.error: dict[str, Any] = document["error"]
        self.format: str = document["model_format"]
        rules = Rules(document["rules"], document["exceptions"])
        rules.check()
        self.pricer = Pricer(rules, document["rows"])
        self.relative, self.reach = (float(document["interval"][k]) for k in ("relative", "reach"))
        self._on: dict[tuple[str, tuple[int, ...]], Table] = {}

    def __repr__(self) -> str:
        return f"KernelTable({self.id!r}, {self.format!r})"

    def summary(self) -> dict[str, Any]:
        own = {"space": OPS, "resolutions": [], "rows": len(self.document["rows"])}
        return heading(self.document) | own | {"missing_rows": 0}

    def read(self, model: ModelSource | ModelGraph, shapes: Shapes | None = None) -> ModelGraph:
        """`shapes` settle open dimensions, by input name."""
        batch = self.target["batch"]
        graph = model if isinstance(model, ModelGraph) else read_model(model, shapes, batch)
        if graph.format != self.format:
            raise InputError(
                f"this table is of {self.target['runtime']}, which runs {self.format} files, "
                f"and the model is {graph.format}"
            )
        return graph

    def missing(self, model: ModelSource | ModelGraph, shapes: Shapes | None = None) -> list[str]:
        """What --cover would add: kernels with no price, or with more work than any measured."""
        kernels, described = self.pricer.kernels(graph := self.read(model, shapes))
        return _named(graph, kernels, self.pricer.price(described, WORK_REACH).missing)

    def predict(
        self, model: ModelSource | ModelGraph | Arch, shapes: Shapes | None = None
    ) -> ModelPrediction | Prediction:
        if isinstance(model, Arch):
            space, size = model.space, model.resolution
            return self.on(space if size in space.resolutions else space.at([size])).predict(model)
        if isinstance(model, dict) or (isinstance(model, str) and _is_arch(model)):
            raise InputError("an arch needs its space: use table.on(space).predict(arch)")
        return self.predict_model(self.read(model, shapes))

    def __call__(self, model: ModelSource | ModelGraph | Arch) -> float:
        return self.predict(model).latency_ms

    def predict_many(self, models: Iterable[ModelSource | ModelGraph | Arch]) -> Floats:
        return np.array([self(model) for model in models])

    def predict_model(self, graph: ModelGraph) -> ModelPrediction:
        kernels, described = self.pricer.kernels(self.read(graph))
        priced = self.pricer.price(described)
        if names := _named(graph, kernels, priced.missing):
            raise NotCoveredError(
                f"this table cannot price {'; '.join(names[:40])}"
                f"{f'; and {len(names) - 40} more' * (len(names) > 40)}. {_advice(names)}"
            )
        if not kernels:
            raise NotCoveredError("this model computes nothing from its inputs")
        total = float(priced.ms.sum())
        factor = float(
            np.exp(self.reach * np.hypot(priced.doubt_ms(described) / total, self.relative))
        )
        rows = [
            {
                "kernel": kernel.name,
                "nodes": [graph.nodes[at].name for at in sorted(kernel.nodes)],
                "shape": list(graph.tensors[kernel.result(graph)].shape or ()),
                "latency_ms": ms,
            }
            for kernel, ms in zip(kernels, priced.ms.tolist(), strict=True)
        ]
        return ModelPrediction(
            total, total / factor, total * factor, graph.input_shapes, self.id, rows
        )

    def on(self, space: "Space | str") -> Table:
        """An ordinary table for the space at its resolutions, with every block priced from this."""
        from latency_tables.spaces.loading import get_space
        from latency_tables.tables.derived import block_table

        space = get_space(space)
        if (key := (space.key, space.resolutions)) not in self._on:
            self._on = dict([*self._on.items(), (key, block_table(self, space))][-_SPACES_KEPT:])
        return self._on[key]


def _is_arch(text: str) -> bool:
    return not is_model_path(text) and ("," in text or "@" in text)


def _named(graph: ModelGraph, kernels: list[Kernel], missing: dict[int, str]) -> list[str]:
    places = defaultdict(list)
    # One shape that depends on the data leaves all those after it unknown too.
    for at in sorted(at for at in missing if is_beyond_cover(missing[at]))[:1] or sorted(missing):
        places[missing[at]].append(graph.nodes[kernels[at].main].name)
    return [
        f"{why} at {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1)
        for why, names in places.items()
    ]


def is_beyond_cover(name: str) -> bool:
    return "only running the model shows" in name


def _advice(names: list[str]) -> str:
    if any(map(is_beyond_cover, names)):
        return "Measure the model with `latlab bench`"
    return "`latlab build ops --cover MODEL -o TABLE` measures what is missing"
