"""Turns a space's torch modules into plain data, so that no server or agent runs users' code."""

import io
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from latency_tables.errors import InputError, excerpt
from latency_tables.kernels.features import MACS, describe
from latency_tables.kernels.fusion import Rules, fuse
from latency_tables.lowering.fragments import SOURCE, Fragment
from latency_tables.lowering.to_onnx import OPSET
from latency_tables.models import onnx_reader
from latency_tables.network import ops, steps
from latency_tables.network.blocks import Recipe, make_block
from latency_tables.network.graph import Block, BlockBuilder
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.slots import export_key
from latency_tables.spaces.space import Space

_LISTED = 4096  # integers in one constant; floats are listed only where they are settings


def exports_of(space: Space, modules: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """The steps of each block that a module makes, by `export_key`."""
    exports = {}

    @cache
    def make(recipe: Recipe) -> Block:
        if recipe.block not in modules:
            return make_block(recipe)
        params = {k: modules.get(v, v) if ".fn" in str(v) else v for k, v in recipe.params}
        try:
            op = _exported(modules[recipe.block](recipe.input, **params), recipe.input)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{recipe.block} with {excerpt(recipe.shown)} failed on shape {recipe.input}: "
                f"{type(error).__name__}: {str(error)[:500]}"
            ) from error
        key = export_key(recipe.block, recipe.shown, recipe.input)
        builder = BlockBuilder(recipe.input)
        exports[key] = [ops.describe_op(op) | {"op": steps.EXPORTED} if op else {"op": "identity"}]
        if op:
            builder.add("module", op)
        return builder.block()

    lay_out(space, make=make)
    return exports


def _exported(module: torch.nn.Module, shape: ops.Shape) -> ops.Exported | None:
    """None for a module that does nothing."""
    with torch.random.fork_rng([]), warnings.catch_warnings():
        # Equal weights, such as an untrained norm's, would be merged or folded away.
        for parameter in module.eval().parameters():
            torch.nn.init.uniform_(parameter, 0.01, 0.02)
        module = torch.nn.Sequential(module).eval()  # or its optional arguments become inputs
        example, file = torch.zeros(1, *shape), io.BytesIO()
        result = module(example)
        if not isinstance(result, torch.Tensor) or result.shape[0] != 1 or result.ndim < 2:
            raise InputError("a module gives one tensor, with the batch as its first axis")
        warnings.simplefilter("ignore")  # the tracing exporter is deprecated, and 50 times faster
        torch._C._jit_set_onnx_log_enabled(False)  # or a failure prints its whole graph
        torch.onnx.export(
            module, (example,), file, dynamo=False, opset_version=OPSET, input_names=[SOURCE],  # type: ignore[arg-type]
            dynamic_axes={SOURCE: {0: "batch"}},
        )  # fmt: skip
    model = onnx.load_from_string(file.getvalue())
    graph = onnx_reader.read(model, {})
    if not graph.nodes:
        return None
    macs = np.nansum(describe(graph, fuse(graph, Rules({}).fate)[0]).features[:, MACS])
    op = _fragment(model.graph, tuple(result.shape[1:]), int(macs))
    return replace(op, params=sum(parameter.numel() for parameter in module.parameters()))


def _fragment(graph: onnx.GraphProto, shape: ops.Shape, macs: int) -> ops.Exported:
    fragment, names = Fragment(OPSET), {SOURCE: SOURCE, "": ""}

    def keep(name: str, values: Any, learned: bool) -> None:
        if values.dtype == np.float32 and (learned or values.size > 8):
            # Scaled so that activations stay near one, whichever axis it is summed along.
            fan = (
                max(prod(values.shape[1:]), values.shape[0] * (values.ndim == 2))
                if values.ndim
                else 1
            )
            positive = values.ndim < 2 and bool((values > 0.5).all())  # as a variance is
            names[name] = fragment.weight(values.shape, min(fan**-0.5, 0.5), positive)
        elif values.size > _LISTED:
            raise InputError(
                f"a module holds a constant of {values.size:,} integers, over {_LISTED:,}"
            )
        else:  # JSON has no infinity
            names[name] = fragment.constant(np.nan_to_num(values), values.dtype.name)

    for tensor in graph.initializer:
        keep(tensor.name, numpy_helper.to_array(tensor), learned=True)
    for node in graph.node:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.domain or any(isinstance(each, onnx.GraphProto) for each in given.values()):
            raise InputError(f"a module may not hold {node.op_type}: only plain ONNX ops, no loops")
        if node.op_type == "Constant":
            keep(node.output[0], numpy_helper.to_array(given["value"]), learned=False)
        else:
            names |= {name: f"t{len(fragment.nodes)}_{at}" for at, name in enumerate(node.output)}
            edges = ([names[name] for name in side] for side in (node.input, node.output))
            fragment.nodes.append((node.op_type, *edges, {k: _plain(v) for k, v in given.items()}))  # type: ignore[arg-type]
    return fragment.op(names[graph.output[0].name], shape, macs)


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, onnx.TensorProto):
        values = np.nan_to_num(numpy_helper.to_array(attribute))
        return {"dtype": values.dtype.name, "values": values.tolist()}
    if isinstance(attribute, list):
        return list(map(_plain, attribute))
    return attribute.decode() if isinstance(attribute, bytes) else attribute
