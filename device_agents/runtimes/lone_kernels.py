"""Times the kernels of a TFLite model without a profiler, by running each one alone."""

from collections.abc import Callable, Mapping, Sequence

from device_agents.runtimes.task import Task
from latency_tables.models import tflite_reader
from latency_tables.protocol.messages import KernelTime, Visit

_ATTEMPTS = 3


def visit_lone_kernels(
    visit: Callable[[Task], Visit],
    content: bytes,
    shapes: Mapping[str, Sequence[int]],
    on_progress: Callable[[], None],
) -> Visit:
    """Returns a visit to the whole model, with the time of each of its kernels.

    A disturbed timing is taken again, which costs far less than the whole visit would. If one stays
    disturbed, the visit is marked as crowded, and the rest are then timed only once.
    """
    is_crowded = False

    def quiet_visit(task: Task) -> Visit:
        nonlocal is_crowded
        for _ in range(1 if is_crowded else _ATTEMPTS):
            result = visit(task)
            on_progress()
            if not result.crowded:
                return result
        is_crowded = True
        return result

    model = tflite_reader.parse(content)
    tflite_reader.resize(model, content, shapes)
    kernels = [
        KernelTime(
            kernel=nodes[-1].kind,
            nodes=[node.name for node in nodes],
            shape=list(shape),
            ms=quiet_visit(Task(content=kernel_content, is_lone_kernel=True)).latency_ms,
        )
        for nodes, shape, kernel_content in tflite_reader.kernels(model)
    ]
    whole = quiet_visit(Task(content=content, shapes=shapes))
    return whole.model_copy(update={"kernels": kernels, "crowded": is_crowded})
