"""Unity's three inference engines, and the operators that each one's importer knows."""

import re
from typing import Any

from torchrl_groupstack.errors import OptionError

BARRACUDA, SENTIS, INFERENCE_ENGINE = "barracuda", "sentis", "inference-engine"
NEWEST_BARRACUDA_OPSET = 12

# From ONNXModelConverter.cs in Barracuda 2.0.0, Sentis 2.1.0 and Inference Engine 2.2.0, which
# ML-Agents 2.0, 3.0 and 4.0 ask for. Later releases of each only add operators.
_EVERYWHERE = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh DepthToSpace Div Dropout
    Elu Equal Exp Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Greater Identity
    InstanceNormalization LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean
    Min Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum Relu Reshape Resize Round Selu Sigmoid Sign Sin Sinh Slice Softmax Softplus
    SpaceToDepth Sqrt Squeeze Sub Sum Tan Tanh Tile TopK Transpose Unsqueeze Upsample Where Xor
"""
# Barracuda lists Shape and Split too, but gets the first wrong and fails on the second.
_FROM_SENTIS = """
    Bernoulli CastLike Celu Compress CumSum Einsum Erf GatherElements GatherND Gelu GreaterOrEqual
    GridSample HardSigmoid HardSwish Hardmax IsInf IsNaN LayerNormalization Mod ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceSumSquare RoiAlign Scatter ScatterElements ScatterND Shape
    Shrink Size Softsign Split ThresholdedRelu Trilu
"""
OPERATORS = {
    BARRACUDA: frozenset(_EVERYWHERE.split()),
    SENTIS: frozenset((_EVERYWHERE + _FROM_SENTIS).split()),
    INFERENCE_ENGINE: frozenset((_EVERYWHERE + _FROM_SENTIS + "Mish").split()),
}

# Options that an importer ignores, and then computes something else: (operator, name): default.
_IGNORED = {
    ("AveragePool", "ceil_mode"): 0,
    ("MaxPool", "ceil_mode"): 0,
    ("MaxPool", "dilations"): 1,
    ("ConvTranspose", "dilations"): 1,
    ("ConvTranspose", "group"): 1,
}
_IGNORED_BY_BARRACUDA = _IGNORED | {("Conv", "group"): 1}

_REPLACEMENTS = {
    "GRU": "Take it out; the LSTM that memory_size adds does export",
    "RNN": "Take it out; the LSTM that memory_size adds does export",
    "Erf": "Use GELU(approximate='tanh') or SiLU",
    "Shape": "Do not let the network use the batch's size, other than to reshape",
}


def choose_engine(engine: str | None, package_version: str | None) -> str | None:
    """Give the engine that was named, or else that of an ML-Agents package, or None."""
    if engine is not None:
        if engine not in OPERATORS:
            raise OptionError(f"engine must be one of {list(OPERATORS)}, not {engine!r}.")
        return engine
    if not package_version:
        return None
    if not (major := re.match(r"(\d+)(\.|$)", str(package_version))):
        raise OptionError(
            f"Cannot tell the engine from the package version {package_version!r}, which is not "
            f"like '3.0.0'. Pass engine= as one of {list(OPERATORS)}."
        )
    return BARRACUDA if int(major[1]) < 3 else SENTIS if int(major[1]) == 3 else INFERENCE_ENGINE


def objection(model: Any, engine: str) -> str | None:
    """Say why the engine would not import the ONNX model, and what to do; or give None."""
    for node in model.graph.node:
        if node.op_type not in OPERATORS[engine]:
            others = [name for name, known in OPERATORS.items() if node.op_type in known]
            remedy = _REPLACEMENTS.get(node.op_type, "Replace that layer")
            if others:
                remedy += f", or pass engine={others[0]!r} if your project has that engine"
            lacking = f"{engine} lacks" if others else "no Unity engine has"
            return (
                f"{_layer(node.name)} needs the operator {node.op_type}, which {lacking}. {remedy}."
            )
        ignored = _IGNORED_BY_BARRACUDA if engine == BARRACUDA else _IGNORED
        for option in node.attribute:
            default = ignored.get((node.op_type, option.name))
            if default is not None and set(option.ints or [option.i]) != {default}:
                return (
                    f"{_layer(node.name)} sets {option.name} on a {node.op_type}, which {engine} "
                    "ignores. Leave that option at its default."
                )
    opset = model.opset_import[0].version
    if engine == BARRACUDA and opset > NEWEST_BARRACUDA_OPSET:
        return (
            f"{engine} does not import opset {opset}. Use opset={NEWEST_BARRACUDA_OPSET} or lower, "
            f"or pass engine={SENTIS!r} if your project has that engine."
        )
    return None


def _layer(node_name: str) -> str:
    """The exporter names a node by the modules that it ran in: `/view/features/network/gru/GRU`."""
    modules = [name for name in node_name.split("/")[1:-1] if name != "view"]
    return f"the layer {'.'.join(modules)!r}" if modules else "the network"
