"""Matches the kernels of onnxruntime's optimised graph with their times and the user's nodes.

On the CPU, onnxruntime moves convolutions to a blocked layout of its own, NCHWc, and converts
tensors at the edges of each blocked region. Such a conversion stands for none of the user's nodes.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import onnx
from onnx import GraphProto, NodeProto

from device_agents.runtimes.onnx_nodes import NamedModel, NodeOwners
from device_agents.runtimes.onnx_profile import KernelEvent
from latency_tables.protocol.messages import KernelTime

_BLOCKED_DOMAIN = "com.microsoft.nchwc"
_TO_BLOCKED, _TO_PLAIN = "ReorderInput", "ReorderOutput"
_CONVERSIONS = (_TO_BLOCKED, _TO_PLAIN)
_SUM_INPUT = 3  # A blocked convolution adds its input at this place to its result.
_SPELLED_OUT = {"HardSwish": ("HardSigmoid", "Mul")}  # A file may hold an activation as its parts.


def kernel_times(
    model: NamedModel, optimised_file: Path, runs: list[list[KernelEvent]]
) -> list[KernelTime]:
    """Returns each kernel's median time over the profiled runs, with the nodes that it runs."""
    optimised = onnx.load(optimised_file, load_external_data=False).graph
    kernels = list(optimised.node)
    # Where dimensions are open, onnxruntime keeps the arithmetic on shapes as kernels.
    running = model.running | {kernel.name for kernel in kernels}
    nodes = [node for node in model.nodes if node.name in running]
    nodes_by_kernel = _Matcher(nodes, optimised).nodes_by_kernel()
    blocked = _blocked_tensors(kernels)
    median_ms = _median_ms_by_name(runs)
    times = []
    for number, event in _numbered_events(kernels, runs[0]):
        kernel = kernels[number]
        prefix = "nchwc." if kernel.domain == _BLOCKED_DOMAIN else ""
        # A blocked tensor's channels are padded, so a conversion is known by its plain side.
        shapes = event.input_shapes if kernel.op_type == _TO_BLOCKED else event.output_shapes
        time = KernelTime(
            kernel=prefix + kernel.op_type,
            nodes=nodes_by_kernel[number],
            shape=shapes[0] if shapes else [],
            ms=median_ms[event.name],
            reads_blocked=not blocked.isdisjoint(kernel.input),
            writes_blocked=not blocked.isdisjoint(kernel.output),
        )
        times.append(time)
    return times


def _blocked_tensors(kernels: list[NodeProto]) -> set[str]:
    """Returns the names of the tensors that are in the blocked layout."""
    blocked: set[str] = set()
    for kernel in kernels:
        works_blocked = kernel.domain == _BLOCKED_DOMAIN or not blocked.isdisjoint(kernel.input)
        if works_blocked and kernel.op_type != _TO_PLAIN:
            blocked.update(kernel.output)
    return blocked


def _median_ms_by_name(runs: list[list[KernelEvent]]) -> dict[str, float]:
    """Returns the median over runs of each kernel's time. A run may call a kernel many times."""
    by_run_ms: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs))
    for number, run in enumerate(runs):
        for event in run:
            by_run_ms[event.name][number] += event.ms
    return {name: median(times_ms) for name, times_ms in by_run_ms.items()}


def _numbered_events(
    kernels: list[NodeProto], run: list[KernelEvent]
) -> Iterator[tuple[int, KernelEvent]]:
    """Yields one event for each kernel that ran, with the kernel's number in the graph.

    The profiler makes up a name for a kernel that has none, so those are matched by their type.
    The kernels inside a Loop or an If match nothing, and are left out.
    """
    by_name = {kernel.name: number for number, kernel in enumerate(kernels)}
    unnamed: dict[str, deque[int]] = defaultdict(deque)
    for number, kernel in enumerate(kernels):
        if not kernel.name:
            unnamed[kernel.op_type].append(number)
    for event in {event.name: event for event in run}.values():
        if event.name in by_name:
            yield by_name[event.name], event
        elif unnamed[event.op_type]:
            yield unnamed[event.op_type].popleft(), event


class _Matcher:
    """Gives each of the user's nodes to a kernel, by what onnxruntime's names and tensors show."""

    def __init__(self, nodes: list[NodeProto], optimised: GraphProto) -> None:
        self._owners = NodeOwners(nodes)
        self._kernels = list(optimised.node)
        self._weights = {tensor.name for tensor in optimised.initializer}
        self._producing_kernel = {
            tensor: number
            for number, kernel in enumerate(self._kernels)
            for tensor in kernel.output
        }
        # A product of more than two axes runs as a Gemm between two reshapes.
        self._gemm_before = {
            number: self._producing_kernel[kernel.input[0]]
            for number, kernel in enumerate(self._kernels)
            if kernel.name.startswith("gemm_output_reshape")
        }

    def nodes_by_kernel(self) -> list[list[str]]:
        """Returns the names of each kernel's nodes."""
        for claim in (
            self._claim_by_name,
            self._claim_by_output,
            self._claim_around_blocked_convolution,
            self._claim_by_input,
        ):
            for number, kernel in enumerate(self._kernels):
                claim(number, kernel)
        numbered = list(enumerate(self._kernels))
        reading_kernel = {tensor: number for number, kernel in numbered for tensor in kernel.input}
        hosts = {
            number: reading_kernel.get(kernel.output[0], number)
            for number, kernel in numbered
            if kernel.op_type not in _CONVERSIONS
        }
        return self._owners.finish(len(self._kernels), hosts | self._gemm_before)

    def _claim_by_name(self, number: int, kernel: NodeProto) -> None:
        """Claims the node that a kernel is named after. A blocked one is named after its output."""
        blocked_name = re.fullmatch(r"(.*?)(_bn|_mul)?_nchwc(_token_\d+)?", kernel.name)
        if blocked_name:
            node = self._owners.producer.get(blocked_name[1])
        elif kernel.op_type.startswith("QLinear"):  # A change of its layout adds a token.
            node = self._owners.by_name.get(re.sub(r"(_token_\d+)+$", "", kernel.name))
        else:
            node = self._owners.by_name.get(re.sub(r"/\w+Fusion/?(_token_\d+)?$", "", kernel.name))
        self._owners.claim(node, number)

    def _claim_by_output(self, number: int, kernel: NodeProto) -> None:
        """Claims the nodes whose outputs a kernel writes, or a conversion's Transpose."""
        owners = self._owners
        if kernel.op_type not in _CONVERSIONS:
            for tensor in kernel.output:
                owners.claim(owners.producer.get(tensor), self._gemm_before.get(number, number))
        elif any(each.name == "channels_last" and each.i for each in kernel.attribute):
            around = [owners.producer.get(kernel.output[0]), *owners.readers[kernel.input[0]]]
            transposes = (node for node in around if node and node.op_type == "Transpose")
            owners.claim(next(transposes, None), number)

    def _claim_around_blocked_convolution(self, number: int, kernel: NodeProto) -> None:
        """Claims the nodes before and after the one that a blocked convolution is named after."""
        is_convolution = kernel.domain == _BLOCKED_DOMAIN and kernel.op_type == "Conv"
        if not (is_convolution and self._owners.claimed[number]):
            return
        last = self._owners.claimed[number][0]
        # A lone batch norm or product can run as a convolution too, with no Conv node before it.
        if not re.search("_(bn|mul)_nchwc", kernel.name):
            self._claim_back_to_convolution(number)
        for op_types in self._fused_after(kernel):
            for reader in self._owners.readers[last.output[0]]:
                if reader.op_type in op_types and self._owners.claim(reader, number):
                    last = reader
                    break

    def _claim_back_to_convolution(self, number: int) -> None:
        """Gives a kernel the unclaimed nodes that feed it, as far back as a Conv node."""
        pending = deque(self._owners.claimed[number])
        while pending:
            node = pending.popleft()
            if node.op_type == "Conv":
                continue
            for tensor in node.input:
                producer = self._owners.producer.get(tensor)
                if producer and self._owners.claim(producer, number):
                    pending.append(producer)

    def _fused_after(self, convolution: NodeProto) -> list[tuple[str, ...]]:
        """Returns a blocked convolution's further steps, each as the ops that it may be."""
        steps: list[tuple[str, ...]] = []
        inputs = convolution.input
        if len(inputs) > _SUM_INPUT and inputs[_SUM_INPUT] not in self._weights:
            steps.append(("Add", "Sum"))
        for attribute in convolution.attribute:
            if attribute.name == "activation":
                activation = attribute.s.decode()
                steps += [(op_type,) for op_type in (activation, *_SPELLED_OUT.get(activation, ()))]
        return steps

    def _claim_by_input(self, number: int, kernel: NodeProto) -> None:
        """Gives a kernel that still has no nodes the free ones that follow the kernel before it."""
        owners = self._owners
        if owners.claimed[number] or kernel.op_type in (*_CONVERSIONS, "Reshape", "Transpose"):
            return
        source = kernel.input[0] if kernel.input else ""
        before = self._producing_kernel.get(source, number)
        if self._kernels[before].op_type == _TO_BLOCKED:
            source = self._kernels[before].input[0]
            before = self._producing_kernel.get(source, number)
        pending = deque([source])
        if source not in owners.readers:  # The tensor is onnxruntime's own.
            pending += [tensor for node in owners.claimed[before] for tensor in node.output]
        while pending:
            for node in owners.readers.get(pending.popleft(), ()):
                if node.op_type != "Pad" and owners.claim(node, number):
                    pending += node.output
