import numpy as np
import pytest
from PIL import Image

from exporters import child_process
from exporters.errors import ModelError
from exporters.model import ModelRequest
from exporters.prepare import validate_requests
from harness.cases import suites
from harness.cases.snapshot import Snapshot
from tests.exporters.small_graphs import in_process, prepare_single_model, write_graph  # noqa: F401

pytestmark = pytest.mark.usefixtures("in_process")

CONSTANTS = {"ones": np.ones(2, np.float32), "three": np.array(3), "yes": np.array(True)}
BRANCHES = "<then_branch = t () => (float[] p) {p = %s}, else_branch = e () => (float[] q) {q = Identity(x)}>"
LOOP_BODY = "<body = b (int64 i, bool c, float[] u, float[] v) => (bool d, float[] p, float[] q) {%s}>"
SUM_NODE = "s = ReduceSum<keepdims=0>(control)"
# In each graph the values of `control` determine the time, and those of `x` do not.
TIMING_GRAPHS = {
    "resize scale": 's = Concat<axis=0>(ones, control) y = Resize(x, "", s)',
    "expand size": "s = Cast<to=7>(control) y = Expand(x, s)",
    "NonZero": "n = NonZero(control) y = Relu(x)",
    "Unique": "n = Unique(control) y = Relu(x)",
    "Compress": "c = Cast<to=9>(control) y = Compress(x, c)",
    "NonMaxSuppression": "n = NonMaxSuppression(control, control) y = Relu(x)",
    "branch": f"{SUM_NODE} c = Cast<to=9>(s) y = If(c) {BRANCHES % 'Relu(x)'}",
    "selection in a branch": f"y = If(yes) {BRANCHES % 'Unique(control)'}",
    "nodes out of order": "y = Expand(x, s) s = Cast<to=7>(control)",
    "trip count": f"{SUM_NODE} n = Cast<to=7>(s) y, z = Loop(n, yes, x, x) "
    + LOOP_BODY % "d = Identity(c) p = Relu(u) q = Relu(v)",
    "loop condition from a carried value": "y, z = Loop(three, yes, ones, control) "
    + LOOP_BODY % "s = ReduceSum<keepdims=0>(u) d = Cast<to=9>(s) p = Identity(v) q = Identity(v)",
}


def write_control_graph(directory, body):
    text = f"(float[1,1,2,2] x, float[2] control) => (float[] y) {{{body}}}"
    return str(write_graph(directory / "m.onnx", text, **CONSTANTS))


@pytest.mark.parametrize("case", TIMING_GRAPHS)
def test_values_that_determine_the_time_are_required(tmp_path, case):
    source = write_control_graph(tmp_path, TIMING_GRAPHS[case])
    with pytest.raises(ModelError, match=r"add --input control=FILE \(.*0\.\.1"):
        validate_requests([ModelRequest(source)])
    validate_requests([ModelRequest(source, values={"control": "0..1"})])


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(control) y = Expand(x, s)",
        f"n = Size(control) c = Cast<to=9>(n) y = If(c) {BRANCHES % 'Add(x, control)'}",
        "n = NonZero(ones) y = Add(x, control)",
        "y, z = Loop(three, yes, x, control) " + LOOP_BODY % "d = Identity(c) p = Add(u, v) q = Relu(v)",
    ],
)
def test_values_that_do_not_determine_the_time_default_to_noise(tmp_path, body):
    assert [(spec.low, spec.high) for spec in prepare_single_model(write_control_graph(tmp_path, body)).inputs] == [
        (0, 1),
        (0, 1),
    ]


def test_snapshot_of_a_model_timed_on_noise_opens_without_options(tmp_path):
    model = prepare_single_model(write_control_graph(tmp_path, TIMING_GRAPHS["NonZero"]), values={"control": "0..1"})
    request = Snapshot.from_model(model, tmp_path, "copy").to_request(tmp_path, "copy")
    assert prepare_single_model(request.source, shapes=request.shapes, values=request.values).inputs == model.inputs


@pytest.mark.parametrize(
    ("declaration", "channel_axis", "expected_pixel"),
    [
        ("float[N,3,4,6]", 1, [1, 0.2, 0]),
        ("uint8[1,4,6,3]", 3, [255, 51, 0]),
        ("int8[1,3,4,6]", 1, [127, -77, -128]),
        ("uint8[1,1,4,6]", 1, [106]),
        ("uint8[4,6,3]", 2, [255, 51, 0]),
    ],
)
def test_image_file_is_converted_to_the_input_layout(tmp_path, declaration, channel_axis, expected_pixel):
    Image.new("RGB", (30, 20), (255, 51, 0)).save(tmp_path / "frame.PNG")
    write_graph(tmp_path / "m.onnx", f"({declaration} x) => (float[] y) {{y = Cast<to=1>(x)}}")
    (tmp_path / "suite.yaml").write_text("models:\n  m: {source: m.onnx, input: frame.PNG}\n")
    (entry,) = suites.load_suite(str(tmp_path / "suite.yaml"))
    model = prepare_single_model(entry.request.source, values=entry.request.values)
    array = np.load(model.files[model.inputs[0].file].path)
    assert (array.shape[1:], array.dtype) == (model.inputs[0].shape[1:], model.inputs[0].dtype)
    np.testing.assert_allclose(np.moveaxis(array, channel_axis, -1).reshape(24, -1), [expected_pixel] * 24)


@pytest.mark.parametrize(("dims", "message"), [("1,3,4,4", "cannot read"), ("1,5,4,4", "not an image with 1 or 3")])
def test_unusable_image_is_refused_with_its_cause(tmp_path, dims, message):
    (tmp_path / "frame.jpg").write_text("text")
    path = write_graph(tmp_path / "m.onnx", f"(float[{dims}] x) => (float[] y) {{y = Relu(x)}}")
    with pytest.raises(ModelError, match=message):
        prepare_single_model(path, values={"": str(tmp_path / "frame.jpg")})


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ("N,3,H,W", {"shapes": {"": (100_000_000, 3, 1, 1)}}),
        ("N,3,H,W", {"shapes": {"": (1, 3, 15_000, 15_000)}}),
        ("N,3,224,224", {"batch": 4000}),
        ("N,1", {"batch": 1_000_001}),
        ("1,3,15000,15000", {}),
        ("100000000,3", {"batch": 1}),
    ],
)
def test_oversized_input_is_refused_before_any_run(tmp_path, dims, options):
    path = write_graph(tmp_path / "m.onnx", f"(float[{dims}] x) => (float[] y) {{y = Relu(x)}}")
    with pytest.raises(ModelError, match="the limit of"):
        validate_requests([ModelRequest(str(path), **options)])


@pytest.mark.parametrize("options", [{"shapes": {"": (1, 3, 10**5, 10**5)}}, {"batch": 10**8}])
def test_oversized_input_of_a_function_is_refused_before_the_export(tmp_path, monkeypatch, options):
    (tmp_path / "net.py").write_text("def make(): pass")
    monkeypatch.delattr(child_process, "call_function")
    with pytest.raises(ModelError, match="the limit of"):
        prepare_single_model(f"{tmp_path}/net.py:make", **options)


def test_limit_applies_to_the_default_batch_of_a_timed_model(tmp_path, monkeypatch):
    monkeypatch.setattr("exporters.inputs.sizing.MAX_INPUT_BYTES", 1000)
    path = write_graph(tmp_path / "m.onnx", "(float[N,4] x) => (float[] y) {y = Relu(x)}")
    assert prepare_single_model(path, is_timed=False).counts.flops == 4
    with pytest.raises(ModelError, match="smaller --batch"):
        prepare_single_model(path)
