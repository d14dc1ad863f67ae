"""Reads the targets that the first release stored, before runtimes declared their abilities."""

from typing import Any


def upgrade_target(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored target with the abilities that its runtime had in the first release."""
    runtime, backend, details = stored["runtime"], stored["backend"], stored["details"]
    abilities: dict[str, Any] = {}
    if runtime == "onnxruntime":
        abilities = {
            "model_format": "onnx",
            "times_kernels": backend == "CPUExecutionProvider",
            "options": {"provider": backend},
        }
    elif runtime == "tflite":
        abilities = {
            "model_format": "tflite",
            "times_kernels": True,
            "options": {"delegate": backend},
            "private_options": ["adb", "benchmark_model"] if "android" in details else [],
        }
    elif runtime == "command":
        abilities = {
            "model_format": backend,
            "times_kernels": backend == "tflite",
            "options": {"model_format": backend},
            "private_options": ["command"],
        }
    elif runtime == "torch" and backend != "cpu":
        is_graph = backend == "cuda-graph"
        options = {"provider": "cuda", "cuda_graph": is_graph, "tf32": details["tf32"]}
        abilities = {"options": options}
    return {"abilities": abilities} | stored
