"""MAC and FLOP formulas for ONNX operators, as functions of tensor shapes."""

import re
from collections.abc import Callable
from math import prod

from onnx import NodeProto

from exporters.graph.graphs import get_attribute
from exporters.graph.shapes import Shape

ShapeGetter = Callable[[str], Shape]  # raises UnknownCostError

STANDARD_DOMAINS = ("", "ai.onnx")
_ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Clip", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish"}
    | {"Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Tanh", "Gelu", "FastGelu", "BiasGelu", "QuickGelu"}
    | {"QLinearSigmoid", "QLinearLeakyRelu", "Erf"}  # before opset 20, GELU is written around Erf
)
_POOLS = frozenset({"MaxPool", "AveragePool", "LpPool", "QLinearAveragePool"})
# An operator outside the standard domain can have any cost, so only those listed here count as 0 MACs.
_ZERO_MAC_EXTENSIONS = re.compile(
    r"(Deq|Q)uantizeLinear|QLinear(Add|Mul|Concat|GlobalAveragePool|Softmax|Where|ReduceMean)"
    r"|(Skip|Embed)(Simplified)?LayerNormalization|GatherBlockQuantized|RotaryEmbedding"
)
# Standard operators with no multiply-adds. Any other one without a formula, such as STFT, DFT or Det, is unknown.
_ZERO_MAC_OPERATORS = re.compile(
    # element-wise
    r"Abs|Add|And|A?(Cos|Sin|Tan)h?|A(cos|sin|tan)h?|Bit\w+|Cast(Like|Map)?|Ceil|Div|Equal|Exp(m1)?|Floor|Is(Inf|NaN)"
    r"|(Greater|Less)(OrEqual)?|Log(1p)?|Max|Mean|Min|Mod|Mul|Neg|Not|Or|Pow|Reciprocal|Round|Shrink|Sign|Sqrt|Sub|Sum"
    r"|Where|Xor|Dropout|DynamicQuantizeLinear|Affine|Scale|ImageScaler"
    # reductions and normalisations
    r"|Arg(Max|Min)|Reduce\w+|Cum(Sum|Prod)|Global\w+Pool|(Log)?Softmax|Hardmax|LRN|\w+Normalization"
    # copying, indexing and resizing
    r"|Identity|Shape|Size|Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Concat(FromSequence)?|Split(ToSequence)?|Slice"
    r"|Pad|Tile|Expand|(Gather|Scatter)(Elements|ND)?|TensorScatter|DepthToSpace|SpaceToDepth|Col2Im|CenterCropPad|Crop"
    r"|MaxUnpool|ReverseSequence|Trilu|OneHot|Resize|Upsample|TopK|NonZero|Compress|Unique|Sequence\w+|Optional\w*"
    # generators, and control flow, whose subgraphs are counted separately
    r"|Constant(OfShape)?|Range|EyeLike|Random\w+|Bernoulli|Multinomial|(Hann|Hamming|Blackman)Window|If|Loop|Scan"
    # ai.onnx.ml
    r"|ArrayFeatureExtractor|Binarizer|CategoryMapper|(Dict|Feature)Vectorizer|Imputer|(Label|OneHot)Encoder"
    r"|Normalizer|Scaler|ZipMap"
)
# No convolution or matrix product, but a number of comparisons that depends on the data.
_DATA_DEPENDENT_OPERATORS = ("NonMaxSuppression", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_LINEAR_MODELS = ("LinearClassifier", "LinearRegressor")


class UnknownCostError(Exception):
    """The graph does not determine the cost of a node."""


def count_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    """Return the multiply-accumulate count of `node`: nonzero for convolutions, matrix products and recurrent cells."""
    op_type = node.op_type
    if (
        node.domain in (*STANDARD_DOMAINS, "com.microsoft")
        and op_type in _MAC_FORMULAS
        and not _is_fused_attention(node)
    ):
        return _MAC_FORMULAS[op_type](node, get_shape)
    if node.domain in (*STANDARD_DOMAINS, "ai.onnx.ml") and (
        _ZERO_MAC_OPERATORS.fullmatch(op_type) or op_type in _DATA_DEPENDENT_OPERATORS or op_type in _LINEAR_MODELS
    ):
        return 0
    if op_type in _ACTIVATIONS or op_type in _POOLS or _ZERO_MAC_EXTENSIONS.fullmatch(op_type):
        return 0
    raise UnknownCostError


def count_other_flops(node: NodeProto, get_shape: ShapeGetter) -> int:
    """Return the FLOPs of `node` that the IoTNet paper's Table 14 counts in addition to the MACs."""
    if node.op_type in _DATA_DEPENDENT_OPERATORS:
        raise UnknownCostError
    if node.op_type in _LINEAR_MODELS:
        return prod(get_shape(node.input[0])[:-1]) * len(get_attribute(node, "coefficients", ()))
    if node.op_type == "BatchNormalization":
        return 2 * prod(get_shape(node.input[0]))
    if node.op_type in _ACTIVATIONS or node.op_type in _POOLS:
        return prod(get_shape(node.input[0]))
    if node.op_type in ("FusedConv", "FusedGemm") and get_attribute(node, "activation"):
        return prod(get_shape(node.output[0]))
    return 0


def _is_fused_attention(node: NodeProto) -> bool:
    return node.op_type == "Attention" and node.domain not in STANDARD_DOMAINS


def _count_conv_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    """Return output elements times kernel elements. Axis 1 of the weights is already the channels per group."""
    weights = node.input[3 if node.op_type == "QLinearConv" else 1]
    return prod(get_shape(node.output[0])) * prod(get_shape(weights)[1:])


def _count_conv_transpose_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    """Return input elements times kernel elements. The zeros that the stride inserts are not counted."""
    return prod(get_shape(node.input[0])) * prod(get_shape(node.input[1])[1:])


def _count_matmul_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    if get_attribute(node, "transBatchA"):
        raise UnknownCostError
    left_shape = get_shape(node.input[0])
    return (
        prod(get_shape(node.output[0]))
        * left_shape[-2 if get_attribute(node, "transA") and len(left_shape) > 1 else -1]
    )


def _count_recurrent_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    """Count one MAC per input and recurrence weight, in all gates and directions, for each step of each sequence."""
    return prod(get_shape(node.input[0])[:2]) * (prod(get_shape(node.input[1])) + prod(get_shape(node.input[2])))


def _count_einsum_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    if len(node.input) == 1:
        return 0
    if len(node.input) > 2:  # depends on the order of the products
        raise UnknownCostError
    terms, arrow, output_term = get_attribute(node, "equation").decode().replace(" ", "").partition("->")
    sizes: dict[str | int, int] = {}
    for term, name in zip(terms.split(","), node.input, strict=True):
        prefix, _, suffix = term.partition("...")
        ellipsis_rank = len(get_shape(name)) - len(prefix) - len(suffix)
        labels: list[str | int] = [*prefix, *range(-ellipsis_rank, 0), *suffix]
        for label, size in zip(labels, get_shape(name), strict=True):
            sizes[label] = max(size, sizes.get(label, 1))
    left_labels, right_labels = (set(term) - {"."} for term in terms.split(","))
    contracted_labels = (left_labels & right_labels) - set(output_term if arrow else "")
    return prod(sizes.values()) if contracted_labels else 0


def _count_attention_macs(node: NodeProto, get_shape: ShapeGetter) -> int:
    """Return the MACs of the query-key product plus those of the score-value product."""
    past_length = get_shape(node.input[4])[-2] if len(node.input) > 4 and node.input[4] else 0
    return (prod(get_shape(node.input[0])) + prod(get_shape(node.output[0]))) * (
        get_shape(node.input[1])[-2] + past_length
    )


_MAC_FORMULAS: dict[str, Callable[[NodeProto, ShapeGetter], int]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "DeformConv", "FusedConv"), _count_conv_macs),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul", "FusedMatMul", "MatMulNBits"), _count_matmul_macs),
    **dict.fromkeys(
        ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "Gemm", "FusedGemm", "QGemm"), _count_matmul_macs
    ),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), _count_recurrent_macs),
    "MatMulBnb4": _count_matmul_macs,
    "ConvTranspose": _count_conv_transpose_macs,
    "Einsum": _count_einsum_macs,
    "Attention": _count_attention_macs,
}
