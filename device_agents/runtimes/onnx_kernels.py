"""Which of the user's nodes each kernel of onnxruntime's optimised graph stands for."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

import onnx

from latency_tables.protocol.messages import KernelTime

_BLOCKED_DOMAIN = "com.microsoft.nchwc"
_CONVERSIONS = _TO_BLOCKED, _TO_PLAIN = "ReorderInput", "ReorderOutput"
_PARTS_OF = {"HardSwish": ("HardSigmoid", "Mul")}  # an activation may be spelled out in the file


def kernel_times(
    nodes: list[onnx.NodeProto], optimised: onnx.GraphProto, runs: list[list[dict[str, Any]]]
) -> Iterator[KernelTime]:
    """`nodes` are the user's, less those folded at loading; `runs` hold the profiler's events."""
    kernels = list(optimised.node)
    members = _Ownership(nodes, optimised).members()
    blocked: set[str] = set()
    for kernel in kernels:
        converts = kernel.domain == _BLOCKED_DOMAIN
        if kernel.op_type != _TO_PLAIN and (converts or blocked.intersection(kernel.input)):
            blocked.update(kernel.output)

    taken: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    for at, run in enumerate(runs):
        for event in run:
            taken[event["name"]][at] += event["dur"] / 1000
    by_name = {kernel.name: at for at, kernel in enumerate(kernels)}
    unnamed = [at for at, kernel in enumerate(kernels) if not kernel.name]
    for name, event in {event["name"]: event for event in runs[0]}.items():
        about = event["args"]
        found = by_name.get(name.removesuffix("_kernel_time"))
        if found is None:  # the profiler makes a name up, as it does inside a Loop or an If
            found = next((n for n in unnamed if kernels[n].op_type == about["op_name"]), None)
            if found is None:
                continue
            unnamed.remove(found)
        kernel = kernels[found]
        shapes = about["input_type_shape" if kernel.op_type == _TO_BLOCKED else "output_type_shape"]
        yield KernelTime(
            kernel=f"nchwc.{kernel.op_type}"
            if kernel.domain == _BLOCKED_DOMAIN
            else kernel.op_type,
            nodes=members[found],
            shape=next(iter(shapes[0].values())) if shapes else [],
            ms=median(taken[name]),
            reads_blocked=bool(blocked.intersection(kernel.input)),
            writes_blocked=bool(blocked.intersection(kernel.output)),
        )


class _Ownership:
    """Gives each of the user's nodes to a kernel, from the surest evidence to the weakest."""

    def __init__(self, nodes: list[onnx.NodeProto], optimised: onnx.GraphProto) -> None:
        self._nodes, self._kernels = nodes, list(optimised.node)
        self._weights = {tensor.name for tensor in optimised.initializer}
        self._maker = {tensor: node for node in nodes for tensor in node.output}
        self._made_by = {t: at for at, kernel in enumerate(self._kernels) for t in kernel.output}
        self._readers = defaultdict(list)
        for node in nodes:
            for tensor in node.input:
                self._readers[tensor].append(node)
        self._owner: dict[str, int] = {}
        self._owned: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        # A product of more than two axes runs as a Gemm between two reshapes.
        self._hosts = {
            at: self._made_by[kernel.input[0]]
            for at, kernel in enumerate(self._kernels)
            if kernel.name.startswith("gemm_output_reshape")
        }

    def members(self) -> list[list[str]]:
        self._by_name()
        for claims in (self._by_output, self._in_blocked_convolution, self._by_input):
            for at, kernel in enumerate(self._kernels):
                claims(at, kernel)
        # What is left was fused into whatever follows it or, at the very end, what precedes it.
        for node in reversed(self._nodes):
            for reader in (each for tensor in node.output for each in self._readers[tensor]):
                if reader.name in self._owner:
                    self._claim(node, self._owner[reader.name])
        members: list[list[str]] = [[] for _ in self._kernels]
        for node in self._nodes:
            for maker in filter(None, map(self._maker.get, node.input)):
                if maker.name in self._owner:
                    self._claim(node, self._owner[maker.name])
            if node.name in self._owner:
                members[self._owner[node.name]].append(node.name)
        # A kernel that the runtime added, as part of one node, belongs with the one that it feeds.
        feeds = {tensor: at for at, kernel in enumerate(self._kernels) for tensor in kernel.input}
        for at, kernel in reversed(list(enumerate(self._kernels))):
            if not members[at] and kernel.op_type not in _CONVERSIONS:
                members[at] = members[self._hosts.get(at, feeds.get(kernel.output[0], at))]
        return members

    def _claim(self, node: onnx.NodeProto | None, at: int) -> bool:
        if node is None or node.name in self._owner:
            return False
        self._owner[node.name] = at
        self._owned[at].append(node)
        return True

    def _by_name(self) -> None:
        """A kernel keeps a node's name, or is named after a node or after a node's output."""
        by_name = {node.name: node for node in self._nodes}
        for at, kernel in enumerate(self._kernels):
            if named := re.fullmatch(r"(.*?)(_bn|_mul)?_nchwc(_token_\d+)?", kernel.name):
                self._claim(self._maker.get(named[1]), at)
            else:
                self._claim(by_name.get(re.sub(r"/\w+Fusion/?(_token_\d+)?$", "", kernel.name)), at)

    def _by_output(self, at: int, kernel: onnx.NodeProto) -> None:
        if kernel.op_type not in _CONVERSIONS:
            for tensor in kernel.output:
                self._claim(self._maker.get(tensor), self._hosts.get(at, at))
        elif any(each.name == "channels_last" and each.i for each in kernel.attribute):
            around = [self._maker.get(kernel.output[0]), *self._readers[kernel.input[0]]]
            self._claim(next((n for n in around if n and n.op_type == "Transpose"), None), at)

    def _in_blocked_convolution(self, at: int, kernel: onnx.NodeProto) -> None:
        """It is named after one tensor, and may hold nodes before that one and after it."""
        if (kernel.domain, kernel.op_type) != (_BLOCKED_DOMAIN, "Conv") or not self._owned[at]:
            return
        last = self._owned[at][0]
        if not re.search("_(bn|mul)_nchwc", kernel.name):
            for node in self._owned[at]:  # it grows, back to the convolution itself
                for tensor in node.input if node.op_type != "Conv" else ():
                    self._claim(self._maker.get(tensor), at)
        act = next((each.s.decode() for each in kernel.attribute if each.name == "activation"), "")
        sums = ("Add", "Sum") if kernel.input[3:] and kernel.input[3] not in self._weights else ()
        for kinds in (sums, (act,), *([part] for part in _PARTS_OF.get(act, ()))):
            readers = (each for each in self._readers[last.output[0]] if each.op_type in kinds)
            last = next((each for each in readers if self._claim(each, at)), last)

    def _by_input(self, at: int, kernel: onnx.NodeProto) -> None:
        """One that nothing names is the free nodes that follow the kernel before it."""
        if self._owned[at] or kernel.op_type in (*_CONVERSIONS, "Reshape", "Transpose"):
            return
        source = kernel.input[0] if kernel.input else ""
        if self._kernels[self._made_by.get(source, at)].op_type == _TO_BLOCKED:
            source = self._kernels[self._made_by[source]].input[0]
        before = [] if source in self._readers else self._owned[self._made_by.get(source, at)]
        tensors = [source, *(tensor for node in before for tensor in node.output)]
        for tensor in tensors:  # it grows
            for node in self._readers.get(tensor, ()):
                if node.op_type != "Pad" and self._claim(node, at):
                    tensors += node.output
