"""Recognises the results of the first release's training runs, which kept no receipts."""

import json
from pathlib import Path

from latency_tables.base.disk import read_bytes
from latency_tables.lowering.model_file import can_write, model_bytes
from pfnas_client.results_folder import Receipt, file_sha256
from pfnas_client.training.supernet import Supernet

_MAX_RESULT_BYTES = 2**24
_RESULT_KEYS = {"space", "epochs", "seconds", "scored_on", "classes", "input"}


def released_receipts(folder: Path, net: Supernet) -> list[Receipt]:
    """Returns receipts for those files beside the net's checkpoint that are as they were written.

    That release's models have no stamp. One counts if `result.json` lists it, and if it has the
    very size that this net has in its format.
    """
    try:
        result = json.loads(read_bytes(folder / "result.json", _MAX_RESULT_BYTES))
    except ValueError:
        return []
    if not isinstance(result, dict) or _RESULT_KEYS - result.keys():
        return []
    receipts = [Receipt.of("result.json", json.dumps(result, indent=1).encode())]
    for model_format in ("onnx", "tflite"):
        path = folder / f"net.{model_format}"
        is_listed = path.name in str(result.get("files"))
        if net.only and is_listed and path.is_file() and can_write(model_format):
            expected = model_bytes(net.only.network(), model_format, stamped=False)
            if path.stat().st_size == len(expected):
                receipts.append(Receipt(path.name, file_sha256(path)))
    return receipts
