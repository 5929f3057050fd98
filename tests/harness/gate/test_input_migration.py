import dataclasses

import pytest

from exporters.model import ModelRequest
from exporters.prepare import validate_requests
from harness.cases import selection
from harness.cases.output_directory import OutputDirectory
from harness.cases.suites import SuiteEntry
from harness.gate import baseline
from tests import device_fixtures
from tests.exporters.small_graphs import in_process, write_graph  # noqa: F401


@pytest.mark.usefixtures("in_process")
def test_baseline_with_default_noise_rebuilds_without_an_input_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graph("m.onnx", "(float[1,4] x) => (int64[] y) {y = NonZero(x)}")
    request = ModelRequest("m.onnx")
    cases = selection.build_cases(
        [dataclasses.replace(request, values={"x": "0..1"})], device_fixtures.create_context()
    )
    baseline.save_baseline(OutputDirectory(tmp_path / "baseline"), [SuiteEntry(request)], cases, None, None)
    (model,) = baseline.load_baseline(tmp_path / "baseline").models
    assert model.request.values == {"x": "0..1"}
    validate_requests([baseline.to_suite_entry(model).request])
