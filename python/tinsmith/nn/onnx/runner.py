"""Loads a model, checks that every node can run, and walks its graph."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np
import onnx

from ...dtype import dtypes
from ...tensor import Tensor
from . import arithmetic, control, movement, network, resize, signals  # noqa: F401 (they fill the table of operators)
from .folding import fold
from .registry import OPERATORS
from .values import Value, code_of, dtype_of, from_array, to_tensor

Scope = MutableMapping[str, Any]
Opsets = dict[str, int]


def domain_of(proto: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def opsets_of(source: onnx.ModelProto | onnx.FunctionProto) -> Opsets:
    return {domain_of(entry): entry.version for entry in source.opset_import}


class Node:
    """One step of a graph: an operator of the table, or a function whose body is other nodes."""

    def __init__(self, runner: OnnxRunner, proto: onnx.NodeProto, opsets: Opsets) -> None:
        self.runner, self.proto = runner, proto
        self.op, self.inputs, self.outputs = proto.op_type, list(proto.input), list(proto.output)
        domain = domain_of(proto)
        self.opset, self.opsets = opsets.get(domain, 1), opsets
        self.operator = OPERATORS.get(self.op) if domain == "" else None
        self.bodies: dict[tuple[bytes, ...], Graph] = {}
        if self.operator:
            self.attributes = {a.name: self.read_attribute(a) for a in proto.attribute}
            unknown = self.attributes.keys() - self.operator.attribute_names
            runner.unsupported.update(f"{self.op} with {name}" for name in unknown)
            return
        self.function = runner.functions.get((proto.domain, self.op, proto.overload))
        known = onnx.defs.has(self.op, self.opset, domain)
        self.schema = onnx.defs.get_schema(self.op, self.opset, domain) if known else None
        if self.function is None and not (self.schema and self.schema.has_context_dependent_function):
            if self.schema and self.schema.has_function:
                self.function = self.schema.function_body
            else:
                runner.unsupported.add(f"{domain}.{self.op}".lstrip("."))
        if self.function is not None:
            self.bodies[()] = self.inline(self.function)

    def read_attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.TENSOR:
            return from_array(onnx.numpy_helper.to_array(value), self.runner.device)
        if attribute.type == attribute.GRAPH:
            return Graph.of(self.runner, value, self.opsets)
        if attribute.type == attribute.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if attribute.type == attribute.STRING else value

    def inline(self, function: onnx.FunctionProto) -> Graph:
        """The function's body, with this node's attributes put in."""
        defaults = [a.default_value for a in self.schema.attributes.values()] if self.schema else []
        given = {a.name: a for a in [*defaults, *function.attribute_proto, *self.proto.attribute] if a.type}
        nodes = [bind_attributes(node, given) for node in function.node]
        opsets = self.opsets | opsets_of(function)
        return Graph(
            [Node(self.runner, node, opsets) for node in nodes], list(function.input), list(function.output), {}
        )

    def body_for(self, inputs: list[Value | None]) -> Graph:
        """Some of the standard's functions are written out only once the types of their inputs are known."""
        if self.function is not None:
            return self.bodies[()]
        shapes = [None if x is None else [s if isinstance(s, int) else None for s in x.shape] for x in inputs]
        types = [
            onnx.TypeProto() if x is None else onnx.helper.make_tensor_type_proto(code_of(x), shape)
            for x, shape in zip(inputs, shapes)
        ]
        key = tuple(proto.SerializeToString() for proto in types)
        if key not in self.bodies:
            assert self.schema
            versions = self.schema.context_dependent_function_opset_versions
            version = max((v for v in versions if v <= self.opset), default=min(versions))
            text = self.schema.get_context_dependent_function_with_opset_version(
                version, self.proto.SerializeToString(), list(key)
            )
            if not text:
                raise NotImplementedError("these inputs and attributes are not supported")
            body = self.inline(onnx.FunctionProto.FromString(text))
            self.runner.refuse_unsupported()
            self.bodies[key] = body
        return self.bodies[key]

    def run(self, scope: Scope) -> Iterable[Any]:
        if unknown := [name for name in self.inputs if name and name not in scope]:
            raise ValueError(f"no earlier node gives the input {unknown[0]}")
        inputs = [scope[name] if name else None for name in self.inputs]
        if not self.operator:
            return self.body_for(inputs).run(inputs, {})
        result = fold(self.op, inputs, self.attributes, len(self.outputs))
        if result is None:
            context = {
                "opset": self.opset,
                "n_outputs": len(self.outputs),
                "device": self.runner.device,
                "scope": scope,
            }
            result = self.operator(inputs, self.attributes, **context)
        return result if isinstance(result, tuple | list) else [result]


def bind_attributes(template: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> onnx.NodeProto:
    node = onnx.helper.make_node(template.op_type, template.input, template.output, domain=template.domain)
    node.overload = template.overload
    for attribute in template.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is None:
            continue
        bound = node.attribute.add()
        bound.CopyFrom(source)
        bound.name = attribute.name
        if attribute.type == attribute.GRAPH and not attribute.ref_attr_name:
            del bound.g.node[:]
            bound.g.node.extend(bind_attributes(inner, given) for inner in attribute.g.node)
    return node


class Graph:
    def __init__(self, nodes: list[Node], inputs: list[str], outputs: list[str], constants: dict[str, Value]) -> None:
        self.nodes, self.inputs, self.outputs, self.constants = nodes, inputs, outputs, constants

    @staticmethod
    def of(runner: OnnxRunner, proto: onnx.GraphProto, opsets: Opsets) -> Graph:
        if proto.sparse_initializer:
            runner.unsupported.add("sparse initializers")
        constants = {t.name: from_array(onnx.numpy_helper.to_array(t), runner.device) for t in proto.initializer}
        nodes = [Node(runner, node, opsets) for node in proto.node]
        return Graph(nodes, [value.name for value in proto.input], [value.name for value in proto.output], constants)

    def run(self, inputs: list[Any], outer: Scope) -> list[Any]:
        """An input that is None or left out takes the initializer of its name, if there is one."""
        given = {name: value for name, value in zip(self.inputs, inputs) if value is not None}
        scope = ChainMap(dict.fromkeys(self.inputs) | self.constants | given, outer)
        for node in self.nodes:
            try:
                scope.update(zip(node.outputs, node.run(scope)))
            except (ValueError, IndexError, TypeError, NotImplementedError) as error:
                error.args = (f"{node.op} {node.proto.name}".rstrip() + f": {error}",)
                raise
        return [scope.get(name) for name in self.outputs]


class OnnxRunner:
    """A model that is called with a dictionary of inputs and gives a dictionary of lazy tensors.

    `model_path` is a path, the bytes of a file (also as a Tensor) or an `onnx.ModelProto`. Loading fails with
    NotImplementedError, and names them all, if there are operators that cannot run.
    """

    def __init__(self, model_path: str | os.PathLike[str] | bytes | Tensor | onnx.ModelProto) -> None:
        self.model = load(model_path)
        self.functions = {(each.domain, each.name, each.overload): each for each in self.model.functions}
        stored = {tensor.name for tensor in self.model.graph.initializer}
        self.graph_inputs = {value.name: value for value in self.model.graph.input if value.name not in stored}
        self.graph_outputs = tuple(value.name for value in self.model.graph.output)
        for value in [*self.model.graph.input, *self.model.graph.output]:
            if not value.type.HasField("tensor_type"):
                raise NotImplementedError(f"ONNX: {value.name} is not a tensor, which is not supported")
            dtype_of(value.type.tensor_type.elem_type)
        self.to(None)

    def to(self, device: str | None) -> OnnxRunner:
        """Puts the weights, and all later work, on `device`."""
        self.device = device
        self.unsupported: set[str] = set()
        self.graph = Graph.of(self, self.model.graph, opsets_of(self.model))
        self.refuse_unsupported()
        return self

    def refuse_unsupported(self) -> None:
        names, self.unsupported = sorted(self.unsupported), set()
        if names:
            raise NotImplementedError(f"ONNX: these operators are not supported: {', '.join(names)}")

    def __call__(self, inputs: dict[str, Any], debug: int = 0) -> dict[str, Tensor]:
        """Inputs are tensors, arrays or lists. A dynamic axis takes any size, a symbolic one too."""
        if debug:
            raise NotImplementedError("ONNX: debug= is not supported; Context(DEBUG=2) prints each kernel")
        if missing := self.graph_inputs.keys() - inputs.keys():
            raise ValueError(f"ONNX: the inputs {sorted(missing)} are missing")
        sizes: dict[str, Any] = {}
        values = [
            self.read_input(spec, inputs[spec.name], sizes) if spec.name in inputs else None
            for spec in self.model.graph.input
        ]
        results = self.graph.run(values, {})
        return {name: to_tensor(value, self.device) for name, value in zip(self.graph_outputs, results)}

    def read_input(self, spec: onnx.ValueInfoProto, value: Any, sizes: dict[str, Any]) -> Tensor:
        declared, dtype = spec.type.tensor_type, dtype_of(spec.type.tensor_type.elem_type)
        if isinstance(value, Tensor | np.ndarray | np.generic):
            tensor = to_tensor(value if isinstance(value, Tensor) else np.asarray(value), self.device)
        else:
            tensor = Tensor(value, self.device, dtype)
        if dtypes.is_float(tensor.dtype) and not dtypes.is_float(dtype):
            raise TypeError(f"ONNX: the input {spec.name} must hold {dtype.tin_name}, not {tensor.dtype.tin_name}")
        if declared.HasField("shape"):
            dims = declared.shape.dim
            if len(dims) != tensor.ndim or not all(fits(dim, size, sizes) for dim, size in zip(dims, tensor.shape)):
                wanted = tuple(dim.dim_param or dim.dim_value or None for dim in dims)
                raise ValueError(f"ONNX: the input {spec.name} must have the shape {wanted}, not {tensor.shape}")
        return tensor.cast(dtype)


def axis_name(dim: onnx.TensorShapeProto.Dimension) -> str:
    """Empty for an axis that need not equal any other. Converters write "?", "None" or "-1" for those."""
    return "" if dim.dim_param in ("?", "None", "-1") else dim.dim_param


def fits(dim: onnx.TensorShapeProto.Dimension, size: Any, named_sizes: dict[str, Any]) -> bool:
    if not isinstance(size, int):
        return dim.dim_value <= 0
    if name := axis_name(dim):
        return named_sizes.setdefault(name, size) == size
    return dim.dim_value <= 0 or dim.dim_value == size


def load(source: Any) -> onnx.ModelProto:
    from google.protobuf.message import DecodeError

    if isinstance(source, Tensor):
        source = source.numpy().tobytes()
    try:
        if isinstance(source, bytes):
            source = onnx.load_model_from_string(source)
        model = source if isinstance(source, onnx.ModelProto) else onnx.load(source, format="protobuf")
    except DecodeError as error:
        raise ValueError(f"ONNX: this is not a model, or it is cut short: {error}") from None
    if not model.graph.output:
        raise ValueError("ONNX: the model has no graph")
    return model
