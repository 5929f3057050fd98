import json

import pytest

from tests import onnx_models
from tests.support import run_bench


@pytest.mark.slow
def test_changed_suite_is_listed_compared_and_saved_for_trend(tmp_path):
    for seed, name in enumerate("abc"):
        onnx_models.create_conv_chain(tmp_path / f"{name}.onnx", 4, seed)
    (tmp_path / "models.yaml").write_text("models: {first: a.onnx, obsolete: b.onnx}")
    run_bench("baseline", "--suite", "models.yaml", "--batch", "4", "--threads", "1", cwd=tmp_path)
    onnx_models.create_conv_chain(tmp_path / "a.onnx", 60)
    (tmp_path / "models.yaml").write_text("models: {renamed: a.onnx, extra: c.onnx}")
    command = ("check", "baseline", "--allow-changes", "--threshold", "60%", "--format", "json")

    def get_outcomes(*options):
        verdicts = json.loads(run_bench(*command, *options, cwd=tmp_path, code=1).stdout)
        return {verdict["model"]: verdict["verdict"] for verdict in verdicts}

    assert get_outcomes("--save") == {"renamed": "regression", "extra": "added", "obsolete": "removed"}
    assert "extra" in run_bench("trend", cwd=tmp_path).stdout
    (tmp_path / "models.yaml").write_text("models: {extra: c.onnx}")
    assert get_outcomes("--max-memory", "0.001") == {"extra": "regression", "first": "removed", "obsolete": "removed"}
