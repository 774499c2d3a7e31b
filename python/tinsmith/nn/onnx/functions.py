"""The rare operators that the standard defines as functions of others. The `onnx` package has their bodies."""

from __future__ import annotations

import os
from collections.abc import Iterator

import onnx

from ... import _core

DOMAIN = "tinsmith.standard"


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs_in(attribute.g)


def value_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    types: dict[str, onnx.TypeProto] = {}
    for graph in graphs_in(onnx.shape_inference.infer_shapes(model).graph):
        types |= {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
        types |= {value.name: value.type for value in [*graph.input, *graph.value_info, *graph.output]}
    return types


def body_of(
    node: onnx.NodeProto, opsets: dict[str, int], types: dict[str, onnx.TypeProto]
) -> onnx.FunctionProto | None:
    opset = opsets.get(node.domain, 1)
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if schema.has_context_dependent_function:
        versions = schema.context_dependent_function_opset_versions
        version = max((v for v in versions if v <= opset), default=min(versions))
        given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), given)
        body = onnx.FunctionProto.FromString(text)
    else:
        body = schema.function_body if schema.has_function else onnx.FunctionProto()
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    body.attribute_proto.extend(default for default in defaults if default.type)
    return body if body.node else None


def with_standard_functions(source: str | os.PathLike[str] | bytes) -> bytes | None:
    """The model, with a function of its own for each such node. None if it has no such node."""
    if isinstance(source, bytes):
        model = onnx.load_model_from_string(source)
    else:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    opsets, types = {entry.domain: entry.version for entry in model.opset_import}, value_types(model)
    pending = [node for graph in graphs_in(model.graph) for node in graph.node]
    pending += [node for function in model.functions for node in function.node]
    count = len(model.functions)
    while pending:
        node = pending.pop()
        if not _core.onnx_has_operator(f"{node.domain}.{node.op_type}".lstrip(".")) and (
            body := body_of(node, opsets, types)
        ):
            body.name, body.domain, body.overload = node.op_type, DOMAIN, str(len(model.functions))
            node.domain, node.overload = body.domain, body.overload
            model.functions.append(body)
            pending += model.functions[-1].node
    return model.SerializeToString() if len(model.functions) > count else None
