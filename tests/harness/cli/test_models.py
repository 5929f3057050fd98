import json

import onnx

from tests.exporters.small_graphs import write_graph
from tests.support import ROOT, run_bench


def test_models_table_lists_counts_and_fidelity(tmp_path):
    table = run_bench("models", "--suite", "table14", cwd=tmp_path).stdout
    (line,) = (line for line in table.splitlines() if line.startswith("iotnet-3-5-k0.14-svhn"))
    assert line.split()[1:] == ["SVHN", "415,824", "499,792", "2,728", "matches"]


def test_export_overwrites_only_with_force(tmp_path):
    (tmp_path / "a.onnx").write_text("mine")
    assert "--force" in run_bench("export", "iotnet-3-4-k0.7", "--out", "a.onnx", cwd=tmp_path, code=2).stderr
    assert (tmp_path / "a.onnx").read_text() == "mine"
    assert "untrained" in run_bench("export", "iotnet-3-4-k0.7", "--out", "a.onnx", "--force", cwd=tmp_path).stderr
    assert onnx.load(tmp_path / "a.onnx").graph.input[0].name == "image"


def test_export_writes_external_weights_of_rebatched_model(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[1,40] x) => (float[1,50] y) {y = MatMul(x, w)}", w=(40, 50))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    run_bench("export", "m.onnx", "--batch", "8", "--out", "new/m.onnx", cwd=tmp_path)
    graph = onnx.load(tmp_path / "new" / "m.onnx").graph
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert len(graph.initializer[0].raw_data) == 8000


def test_tuned_directory_is_counted_and_exported_as_its_plain_model(tmp_path):
    directory = ROOT / "tests/harness/stored/version-1/tuned"
    plain_path = directory / "plain/model.onnx"
    result = run_bench("models", directory, plain_path, "--format", "json", cwd=tmp_path)
    tuned_row, plain_row = json.loads(result.stdout)
    assert tuned_row == plain_row | {"model": "net"} and tuned_row["macs"] > 0
    assert "before tuning" in run_bench("export", directory, "--out", "net.onnx", cwd=tmp_path).stderr
    assert (tmp_path / "net.onnx").read_bytes() == plain_path.read_bytes() != (directory / "model.onnx").read_bytes()
