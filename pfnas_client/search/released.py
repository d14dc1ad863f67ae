"""Recognises the results of the first release's searches, which kept no receipts."""

import json
import struct
from contextlib import suppress
from pathlib import Path

from latency_tables.base.disk import read_bytes
from pfnas_client.results_folder import Receipt
from pfnas_client.search.winners import RESULTS_FILE

_MAX_FILE_BYTES = 2**24
_PNG_SIZE = slice(16, 24)  # A PNG file has its width and its height here.
_PNG_HEADER_BYTES = 256

# Each picture had a fixed height in pixels, and its width was a multiple of that of one panel.
_PANEL_SIZES = {"front.png": (374, 418), "frontier.png": (770, 506), "histograms.png": (770, 572)}


def released_receipts(folder: Path, pictures: list[str]) -> list[Receipt]:
    """Returns receipts for those files of a search's folder that are as that release wrote them."""
    receipts = []
    # A file that is missing, or that has another form, simply gets no receipt.
    with suppress(ValueError, LookupError, TypeError, AttributeError, StopIteration):
        receipts += _result_receipts(read_bytes(folder / RESULTS_FILE, _MAX_FILE_BYTES))
    for name in pictures:
        with suppress(ValueError, struct.error):
            content = read_bytes(folder / name, _MAX_FILE_BYTES)
            if _is_released_picture(name, content):
                receipts.append(Receipt.of(name, content))
    return receipts


def _result_receipts(content: bytes) -> list[Receipt]:
    """Returns receipts for what the release would have written for these results."""
    winners = json.loads(content)
    if not (isinstance(winners, list) and winners):
        return []
    receipts = [Receipt.of(RESULTS_FILE, json.dumps(winners, indent=1).encode())]
    for rank, winner in enumerate(winners, 1):
        budgets = (value for key, value in winner.items() if key.startswith("budget_"))
        label = rank if "phi" in winner else next(budgets)
        if winner["arch"]:
            subnet = json.dumps(winner["subnet"]).encode()
            receipts.append(Receipt.of(f"winner-{label:g}.json", subnet))
    return receipts


def _is_released_picture(name: str, content: bytes) -> bool:
    width, height = struct.unpack(">II", content[_PNG_SIZE])
    panel_width, panel_height = _PANEL_SIZES[name]
    panels = round(width / panel_width)
    has_our_size = height == panel_height and abs(width - panels * panel_width) <= 1
    return has_our_size and b"Matplotlib" in content[:_PNG_HEADER_BYTES]
