"""Recognises the results of the first release's training runs, which kept no receipts."""

import json
from pathlib import Path

from latency_tables.base.disk import read_bytes
from pfnas_client.results_folder import Receipt
from pfnas_client.training.supernet import Supernet

_MAX_RESULT_BYTES, _MAX_MODEL_BYTES = 2**24, 2**31
_RESULT_KEYS = {"space", "epochs", "seconds", "scored_on", "classes", "input"}
_COPYING_S = 1.0  # A copy of the folder may have written the files in another order.


def released_receipts(folder: Path, net: Supernet) -> list[Receipt]:
    """Returns receipts for those files beside the net's checkpoint that are as they were written.

    That release's models have no stamp. One counts if `result.json` lists it, if it is no newer
    than that file, and if it holds the checkpoint's own weights.
    """
    result_file = folder / "result.json"
    try:
        result = json.loads(read_bytes(result_file, _MAX_RESULT_BYTES))
    except ValueError:
        return []
    if not isinstance(result, dict) or _RESULT_KEYS - result.keys():
        return []
    receipts = [Receipt.of(result_file.name, json.dumps(result, indent=1).encode())]
    written_by = result_file.stat().st_mtime + _COPYING_S
    for path in (folder / "net.onnx", folder / "net.tflite"):
        is_listed = path.name in str(result.get("files"))
        if is_listed and path.is_file() and path.stat().st_mtime <= written_by:
            content = read_bytes(path, _MAX_MODEL_BYTES)
            if _holds_weights(content, net):
                receipts.append(Receipt.of(path.name, content))
    return receipts


def _holds_weights(model: bytes, net: Supernet) -> bool:
    """Looks for one of the net's biases. A classifier's is exported exactly as it was trained."""
    biases = [tensor for name, tensor in net.tensors.items() if name.endswith("bias")]
    return any(bias.any() and bias.numpy().tobytes() in model for bias in reversed(biases))
