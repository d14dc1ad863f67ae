"""Spells the token ops in TFLite. Images have their channels last there, just as tokens do."""

from ai_edge_litert import schema_py_generated as schema

from latency_tables.lowering.layers import Layer
from latency_tables.lowering.quantisation import POSITIVE, PROBABILITY, SIGNED, Range
from latency_tables.lowering.tflite_graph import TfliteGraph
from latency_tables.network import ops
from latency_tables.network.token_ops import token_count

_SWAP_TOKENS_AND_HEADS = (0, 2, 1, 3)


def layer_norm(graph: TfliteGraph, layer: Layer, op: ops.LayerNorm, x: int, out: int) -> int:
    """Adds x * factor + (bias - mean * factor), where factor = weight / √(variance + eps).

    TFLite has no operator for a layer norm. These ten are how Keras's layer computes it.
    """
    assert layer.weight
    assert layer.bias
    name, dims = layer.name, graph.file.shape(x)

    def per_token(part: str, value_range: Range) -> int:
        return graph.activation(f"{name}.{part}", (*dims[:-1], 1), value_range)

    def per_element(part: str, value_range: Range = SIGNED) -> int:
        return graph.activation(f"{name}.{part}", dims, value_range)

    axes = graph.integers(f"{name}.axes", [len(dims) - 1])
    weight = graph.operand(f"{name}.weight", layer.weight)
    bias = graph.operand(f"{name}.bias", layer.bias)
    mean = graph.mean(x, axes, per_token("mean", SIGNED))
    squares = graph.operator("SQUARED_DIFFERENCE", [x, mean], per_element("squares", POSITIVE))
    variance = graph.mean(squares, axes, per_token("variance", POSITIVE))
    padded = graph.add(variance, graph.scalar(f"{name}.eps", op.eps), per_token("padded", POSITIVE))
    inverse = graph.operator("RSQRT", [padded], per_token("inverse", POSITIVE))
    factor = graph.multiply(inverse, weight, per_element("factor"))
    scaled = graph.multiply(x, factor, per_element("scaled"))
    scaled_mean = graph.multiply(mean, factor, per_element("scaled_mean"))
    shift = graph.operator("SUB", [bias, scaled_mean], per_element("shift"), schema.SubOptionsT())
    return graph.add(scaled, shift, out)


def attention(
    graph: TfliteGraph, layer: Layer, op: ops.Attention, inputs: list[int], out: int
) -> int:
    """Adds softmax(QKᵀ / √d) V for each head, where d is a head's size."""
    name = layer.name
    tokens, head_size = token_count(layer.input_shape), op.head_size(layer.input_shape)

    def split_heads(tensor: int, role: str) -> int:
        dims = (graph.batch, tokens, op.heads, head_size)
        split = graph.reshaped(tensor, dims, f"{name}.{role}.split")
        return graph.transposed(split, _SWAP_TOKENS_AND_HEADS, f"{name}.{role}")

    def per_head(part: str, width: int, value_range: Range = SIGNED) -> int:
        dims = (graph.batch, op.heads, tokens, width)
        return graph.activation(f"{name}.{part}", dims, value_range)

    queries, keys, values = map(split_heads, inputs, ("queries", "keys", "values"))
    factor = graph.scalar(f"{name}.factor", head_size**-0.5)
    scaled = graph.multiply(queries, factor, per_head("scaled", head_size))
    scores = per_head("scores", tokens)
    graph.operator("BATCH_MATMUL", [scaled, keys], scores, schema.BatchMatMulOptionsT(adjY=True))
    shares = graph.softmax(scores, per_head("shares", tokens, PROBABILITY))
    mixed = per_head("mixed", head_size)
    graph.operator("BATCH_MATMUL", [shares, values], mixed, schema.BatchMatMulOptionsT())
    joined = graph.transposed(mixed, _SWAP_TOKENS_AND_HEADS, f"{name}.joined")
    return graph.reshape(joined, out, name)
