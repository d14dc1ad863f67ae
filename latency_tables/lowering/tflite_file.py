"""Packs tensors and operators into a TFLite flatbuffer, through LiteRT's schema."""

from collections.abc import Iterator
from math import prod
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from latency_tables.lowering.layers import pieces
from latency_tables.network.ops import Shape

_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "int8": schema.TensorType.INT8,
    "int32": schema.TensorType.INT32,
}
_ALIGNMENT = 16  # the schema asks for it, and its generated packer does not provide it

Quantisation = tuple[NDArray[np.float32], int, int]  # scales, zero point, axis


class TfliteFile:
    def __init__(self) -> None:
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: dict[tuple[int, int], int] = {}
        self._data: list[tuple[NDArray[Any], int]] = []  # values that repeat, and how many in all
        self.source = self.result = 0

    def shape(self, tensor: int) -> Shape:
        return tuple(self._tensors[tensor].shape.tolist())

    def tensor(
        self, name: str, shape: Shape, dtype: str, quantisation: Quantisation | None = None
    ) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.type = name, np.array(shape, np.int32), _TYPES[dtype]
        if quantisation:
            scales, zero, axis = quantisation
            tensor.quantization = q = schema.QuantizationParametersT()
            q.scale, q.quantizedDimension = scales, axis
            q.zeroPoint = np.full(len(scales), zero, np.int64)
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def constant(
        self,
        name: str,
        period: NDArray[Any],
        shape: Shape | None = None,
        quantisation: Quantisation | None = None,
    ) -> int:
        shape = period.shape if shape is None else shape
        index = self.tensor(name, shape, period.dtype.name, quantisation)
        self._data.append((period.ravel(), prod(shape)))
        self._tensors[index].buffer = len(self._data)  # buffer 0 stays empty
        return index

    def operator(
        self,
        kind: str,
        inputs: list[int],
        output: int,
        options: str | None = None,
        version: int = 1,
        **fields: Any,
    ) -> int:
        operator = schema.OperatorT()
        code = getattr(schema.BuiltinOperator, kind), version
        operator.opcodeIndex = self._codes.setdefault(code, len(self._codes))
        operator.inputs, operator.outputs = np.array(inputs, np.int32), np.array([output], np.int32)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        self._operators.append(operator)
        return output

    def outline(self) -> Any:
        """A `ModelT` whose buffers hold only their first values: to be read, and not run."""
        model = schema.ModelT()
        model.version, model.description = 3, "latlab"
        model.buffers = [schema.BufferT(), *(schema.BufferT(p.view("u1")) for p, _ in self._data)]
        model.operatorCodes = [
            schema.OperatorCodeT(min(code, 127), None, version, code)
            for code, version in self._codes
        ]
        edges = [self.source], [self.result]
        model.subgraphs = [schema.SubGraphT(self._tensors, *edges, self._operators)]
        return model

    def pieces(self) -> Iterator[bytes]:
        return iter([self.pack()])

    def pack(self) -> bytes:
        return packed(self.outline(), [pieces(*data) for data in self._data])


def packed(model: Any, contents: list[list[Any]]) -> bytes:
    """A `ModelT` as a file. `contents` are the pieces of each buffer but the first, empty one."""
    sizes = [sum(map(len, data)) for data in contents]
    builder = flatbuffers.Builder(sum(sizes) + 1024 * len(model.subgraphs[0].tensors) + 2**16)
    model.buffers = [schema.BufferT(), *map(_Buffer, contents, sizes)]
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _Buffer:
    """Stands in for `schema.BufferT`, to write its data aligned and in place."""

    def __init__(self, data: list[bytes], size: int) -> None:
        self._data, self._size = data, size

    def Pack(self, builder: Any) -> Any:
        builder.StartVector(1, self._size, _ALIGNMENT)
        builder.head = at = builder.Head() - self._size
        with memoryview(builder.Bytes) as target:
            for piece in self._data:
                target[at : at + len(piece)] = piece
                at += len(piece)
        vector = builder.EndVector()
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)
