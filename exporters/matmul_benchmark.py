"""A MatMul model large enough to measure a processor's peak throughput."""

from exporters import cache
from exporters.model import Model, ModelRequest
from exporters.prepare import prepare_models

MATRIX_SIZE = 512
MACS = MATRIX_SIZE**3


def create_matmul_model() -> Model:
    path = cache.ensure_file(
        cache.get_entry_directory("matmul"),
        "product.onnx",
        lambda output_path: output_path.write_bytes(_serialize_model()),
    )
    (model,) = prepare_models([ModelRequest(str(path), "a matrix product")], lambda message: None)
    assert isinstance(model, Model)
    return model


def _serialize_model() -> bytes:
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    weights = numpy_helper.from_array(
        np.random.RandomState(0).standard_normal((MATRIX_SIZE, MATRIX_SIZE)).astype(np.float32), "w"
    )
    input_info, output_info = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, MATRIX_SIZE, MATRIX_SIZE]) for name in "xy"
    )
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], "product", [input_info], [output_info], [weights]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return bytes(model.SerializeToString())
