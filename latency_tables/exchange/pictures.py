"""Saves a figure, with a mark by which latlab knows its own pictures."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latency_tables.base.disk import read_bytes
from latency_tables.base.outputs import FileKind, require_replaceable, write_file
from latency_tables.errors import InputError, listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARK = "latlab picture"
_MAX_PICTURE_BYTES = 2**26
_DOTS_PER_INCH = 110

# Each format takes the mark under another of `savefig`'s arguments.
_MARKING: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _MARK}},
    "svg": {"metadata": {"Creator": _MARK}},
    "pdf": {"metadata": {"Creator": _MARK}},
    "jpg": {"pil_kwargs": {"comment": _MARK}},
}


def _is_our_picture(path: Path) -> bool:
    is_small = path.stat().st_size <= _MAX_PICTURE_BYTES
    return is_small and _MARK.encode() in read_bytes(path, _MAX_PICTURE_BYTES)


PICTURE = FileKind("a picture", _is_our_picture)


def require_picture(path: Path, *, force: bool = False) -> None:
    """Raises an InputError unless `save_picture` may write to the path."""
    if _format_of(path) not in _MARKING:
        raise InputError(f"{path}: a picture's name ends in one of {listing(_MARKING)}")
    require_replaceable(path, PICTURE, force=force)


def save_picture(figure: "Figure", path: Path, *, force: bool = False) -> None:
    """Writes a figure in the format that the path's suffix names."""
    require_picture(path, force=force)
    content, picture_format = io.BytesIO(), _format_of(path)
    figure.savefig(content, format=picture_format, dpi=_DOTS_PER_INCH, **_MARKING[picture_format])
    write_file(path, content.getvalue(), PICTURE, force=force)


def _format_of(path: Path) -> str:
    return path.suffix.removeprefix(".").lower()
