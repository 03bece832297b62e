"""Extracts the weights from an ONNX file.

Installing the onnx package would upgrade the user's protobuf, which breaks other node packs.
"""

from collections import defaultdict
from typing import Any

import torch
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from torch import Tensor

# Field numbers of onnx.proto.
MODEL_GRAPH = 7
MODEL_METADATA = 14
GRAPH_NODE = 1
GRAPH_INITIALIZER = 5
NODE_INPUT = 1
TENSOR_DIMS = 1
TENSOR_NAME = 8
TENSOR_RAW_DATA = 9
ENTRY_KEY = 1
ENTRY_VALUE = 2


def _parse_fields(message: bytes) -> dict[int, list[Any]]:
    """Return the values of a serialized protobuf `message` by field number."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def parse_model(data: bytes) -> tuple[list[Tensor], dict[str, str]]:
    """Return the weights in the order in which the graph uses them, and the model's metadata."""
    model = _parse_fields(data)
    graph = _parse_fields(model[MODEL_GRAPH][0])
    weights_by_name = {}
    for initializer in map(_parse_fields, graph[GRAPH_INITIALIZER]):
        shape = initializer[TENSOR_DIMS]
        if len(shape) > 1 or sum(shape) > 5:  # The other initializers are scalars, axes and shapes.
            values = torch.frombuffer(bytearray(initializer[TENSOR_RAW_DATA][0]), dtype=torch.float32)
            weights_by_name[initializer[TENSOR_NAME][0]] = values.view(shape)
    input_names = (name for node in graph[GRAPH_NODE] for name in _parse_fields(node)[NODE_INPUT])
    entries = map(_parse_fields, model[MODEL_METADATA])
    metadata = {entry[ENTRY_KEY][0].decode(): entry[ENTRY_VALUE][0].decode() for entry in entries}
    return [weights_by_name[name] for name in input_names if name in weights_by_name], metadata
