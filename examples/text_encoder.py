"""A space of torch modules: small transformers over 32 or 64 token vectors."""

from torch import nn


def project(shape, width):
    """Returns a linear layer. `shape` is that of the block's input, without the batch."""
    return nn.Linear(shape[-1], width)


def encoder(shape, heads, expand):
    """Returns one transformer layer, whose hidden width is `expand` times that of its input."""
    width = shape[-1]
    return nn.TransformerEncoderLayer(width, heads, expand * width, batch_first=True)


SPACE = {
    "input": ["r", 64],
    "resolutions": [32, 64],
    "choices": {"width": [64, 128], "depth": [1, 2, 3], "heads": [2, 4], "expand": [2, 4]},
    "layers": [
        {"name": "embed", "block": project, "width": {"choice": "width"}},
        {
            "name": "encoder",
            "block": encoder,
            "depth": {"choice": "depth"},
            "heads": {"choice": "heads"},
            "expand": {"choice": "expand"},
        },
        {"name": "tags", "block": project, "width": 9},
    ],
}
