"""Checks what training needs of a space and of the hardware. No check loads an image."""

import re

import torch

from latency_tables.errors import InputError
from latency_tables.spaces.space import Space

_COLOUR_CHANNELS = 3


def open_provider(provider: str) -> torch.device:
    """Returns the device for `cpu`, `cuda` or `cuda:N`."""
    found = re.fullmatch(r"cpu|cuda(?::(\d{1,2}))?", provider)
    if not found:
        raise InputError(f"training runs on cpu, cuda or cuda:N, not on {provider!r}")
    card = int(found[1] or 0)
    if provider != "cpu" and card >= torch.cuda.device_count():
        raise InputError(f"torch {torch.__version__} finds no GPU {card}")
    torch.set_flush_denormal(True)
    return torch.device(provider)


def require_image_classifier(space: Space) -> None:
    """Raises an InputError, with the reason, unless latlab can train the space's nets on images."""
    reason = _why_not_trainable(space)
    if reason:
        raise InputError(
            f"{space.name} cannot be trained on images: {reason}. Train it with your own code, "
            "and give a search that code as --accuracy module:function"
        )


def require_outputs(space: Space, classes: int) -> None:
    """Raises an InputError unless the space's nets have an output for each class."""
    outputs = space.smallest().network().output[0]
    if classes > outputs:
        advice = f"use the space {space.name}+classes={classes}"
        raise InputError(
            f"the images have {classes} classes and {space.name} has {outputs} outputs; "
            f"{advice if has_classes_setting(space) else 'widen its last layer'}"
        )


def has_classes_setting(space: Space) -> bool:
    """Says whether the rule `classes=N` changes the space."""
    return any("classes" in layer for layer in space.spec["layers"])


def _why_not_trainable(space: Space) -> str | None:
    if space.has_modules:
        return "its blocks are torch modules, which latlab only exports and times"
    for resolution in space.resolutions:
        shape = space.input_shape(resolution)
        if shape != (_COLOUR_CHANNELS, resolution, resolution):
            return (
                f"its input is {'x'.join(map(str, shape))}, and not a colour image "
                f"of 3x{resolution}x{resolution}"
            )
    for arch in (space.smallest(), space.largest()):
        output = arch.network().output
        if len(output) != 1:
            return f"its output is {'x'.join(map(str, output))}, and not one score for each class"
    return None
