"""Rewrite a traced graph into the forms that all of Unity's engines take.

Barracuda works out any `Shape` for a batch of 1, and cannot import a `Split`. Running the graph at
two batch sizes tells which of its sizes are the batch's, and which of its values never change.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, checker, helper, numpy_helper

from torchrl_groupstack.training.export.contract import Tensors, UnityModel, noise
from torchrl_groupstack.vmas.keys import Shape

Arrays = dict[str, np.ndarray]

_RANDOM = ("Random", "Multinomial", "Bernoulli")
_RESHAPES = ("Reshape", "Flatten", "Expand")


def run(model: ModelProto, feeds: Sequence[Tensors]) -> list[Arrays]:
    """Give the model's inputs and outputs by name, for each feed."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    given = [{name: x.numpy() for name, x in feed.items()} for feed in feeds]
    return [feed | dict(zip(names, session.run(names, feed), strict=True)) for feed in given]


def make_portable(model: ModelProto, policy: UnityModel) -> None:
    """Change the policy's traced model in place, and add the constants that Unity reads."""
    graph = model.graph
    # Tracing drops the inputs that nothing reads, and some of the shapes.
    inputs, outputs = _declared(policy.inputs), _declared(policy.outputs)
    rewriter = _Rewriter(model, _all_values(model, policy))
    nodes = [new for node in graph.node for new in rewriter.rewrite(node)]
    for name, values in policy.constants.items():
        array = np.array(values, np.float32)
        constant = rewriter.constant(f"{name}.value", array)
        nodes.append(helper.make_node("Identity", [constant], [name], name))
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape))
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    weights = [weight for weight in graph.initializer if weight.name in needed]
    graph.CopyFrom(helper.make_graph(kept[::-1], graph.name, inputs, outputs, weights))
    checker.check_model(model)


def _declared(shapes: dict[str, Shape]) -> list[ValueInfoProto]:
    declared = []
    for name, shape in shapes.items():
        kind = TensorProto.INT64 if name.endswith("discrete_actions") else TensorProto.FLOAT
        declared.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
    return declared


def _all_values(model: ModelProto, policy: UnityModel) -> list[Arrays]:
    nodes, weights = model.graph.node, model.graph.initializer
    everything = [ValueInfoProto(name=name) for node in nodes for name in node.output if name]
    graph = helper.make_graph(nodes, "all", _declared(policy.inputs), everything, weights)
    exposed = ModelProto(graph=graph, opset_import=model.opset_import, ir_version=model.ir_version)
    return run(exposed, [noise(policy.inputs, (rows,)) for rows in (2, 3)])


class _Rewriter:
    """Takes the nodes in order, and gives those that replace each."""

    def __init__(self, model: ModelProto, values: Sequence[Arrays]) -> None:
        self.graph, self.opset, self.values = model.graph, model.opset_import[0].version, values
        self.outputs = {output.name for output in self.graph.output}
        self.fixed = {weight.name for weight in self.graph.initializer} | {""}
        self.from_shapes = set(self.fixed)  # values that the inputs' contents do not affect
        self.aliases: dict[str, str] = {}

    def rewrite(self, node: NodeProto) -> Iterator[NodeProto]:
        node.input[:] = [self.aliases.get(name, name) for name in node.input]
        kind, result = node.op_type, node.output[0]
        if self._never_changes(node):
            for name in node.output:
                self.constant(name, self.values[0][name])
        elif kind == "Split":
            yield from self._slices(node)
        elif kind in _RESHAPES and self._is_idle(node):
            self.aliases[result] = node.input[0]
        elif kind in ("Reshape", "Flatten") and (target := self._target(result)):
            shape = self.constant(f"{result}.shape", np.array(target, np.int64))
            yield helper.make_node("Reshape", [node.input[0], shape], [result], node.name)
        else:
            yield node

    def _never_changes(self, node: NodeProto) -> bool:
        blind = node.op_type == "Shape" or self.from_shapes.issuperset(node.input)
        if not blind or node.op_type.startswith(_RANDOM):
            return False
        self.from_shapes.update(node.output)
        first, second = self.values
        same = all(np.array_equal(first[name], second[name]) for name in node.output)
        return same and self.outputs.isdisjoint(node.output)

    def _is_idle(self, node: NodeProto) -> bool:
        source, result = node.input[0], node.output[0]
        if source in self.fixed or result in self.outputs:
            return False
        return all(values[source].shape == values[result].shape for values in self.values)

    def _target(self, name: str) -> list[int] | None:
        """The shape with -1 for the batch's dimension, if only one depends on the batch."""
        first, second = (values[name].shape for values in self.values)
        target = [size if size == other else -1 for size, other in zip(first, second, strict=True)]
        return target if target.count(-1) == 1 and 0 not in target else None

    def _slices(self, node: NodeProto) -> Iterator[NodeProto]:
        source, start = node.input[0], 0
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        axis %= self.values[0][node.output[0]].ndim
        for name in node.output:
            end = start + self.values[0][name].shape[axis]
            limits: dict[str, Any] = {"starts": [start], "ends": [end], "axes": [axis]}
            if self.opset < 10:
                yield helper.make_node("Slice", [source], [name], f"{name}.slice", **limits)
            else:
                given = [self.constant(f"{name}.{k}", np.array(v)) for k, v in limits.items()]
                yield helper.make_node("Slice", [source, *given], [name], f"{name}.slice")
            start = end

    def constant(self, name: str, value: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        self.fixed.add(name)
        return name
