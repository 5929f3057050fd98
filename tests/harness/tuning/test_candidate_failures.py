"""A rewrite or candidate that fails does not affect the other candidates."""

import json

import pytest

from devices.errors import WorkerError
from devices.inventory import Device
from exporters.model import ModelRequest
from exporters.rewrites import recipes
from exporters.variants import candidates
from harness.cases import selection
from harness.cases.output_directory import OutputDirectory
from harness.measurement.jobs import JobFactory
from harness.tuning import tuner, variants
from harness.tuning.confirmation import Confirmer
from harness.tuning.search import TuningObjective
from tests import device_fixtures, onnx_models

CRASHING_MODULE = """
import os
from exporters.variants.candidates import write_rewritten_variants
from exporters.rewrites import recipes
recipes.{function_name} = lambda *arguments, **options: os._exit(9)
"""


@pytest.fixture
def case(tmp_path):
    path = onnx_models.create_conv_chain(tmp_path / "net.onnx", 3, channel_count=2, image_size=32)
    return selection.build_cases([ModelRequest(str(path))], device_fixtures.create_context(), [128], [1])[0]


def get_changes(result):
    return {change for graph in result.graphs for change in graph.changes}


def test_exception_in_rewrite_skips_only_its_recipes(case, tmp_path, monkeypatch):
    assert "spread images" in get_changes(candidates.write_rewritten_variants(case.model, 8, tmp_path))
    monkeypatch.setattr(recipes, "spread_images", lambda *arguments: 1 / 0)
    result = candidates.write_rewritten_variants(case.model, 8, tmp_path)
    assert get_changes(result) == {"pad channels"}
    assert "ZeroDivisionError" in result.failures[0]


@pytest.mark.slow
@pytest.mark.parametrize(("function_name", "expected"), [("spread_images", {"pad channels"}), ("read_graph", set())])
def test_process_crash_in_rewrite_skips_only_its_recipes(case, tmp_path, monkeypatch, function_name, expected):
    (tmp_path / "crashing_rewrites.py").write_text(CRASHING_MODULE.format(function_name=function_name))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(variants, "REWRITE_FUNCTION", "crashing_rewrites:write_rewritten_variants")
    result = variants.create_variants(case.model, 8, tmp_path)
    assert get_changes(result) == expected
    assert result.output_axes == {"y": 0}
    assert "exit code 9" in result.failures[0]


@pytest.mark.slow
def test_failed_upload_and_failed_confirmation_skip_only_their_candidates(case, tmp_path, monkeypatch):
    create_job, check_outputs, injected_faults = JobFactory.create_job, Confirmer._check_outputs, []

    def fail_once(fault):
        if fault not in injected_faults:
            injected_faults.append(fault)
            raise WorkerError(f"injected {fault} failure")

    def create_job_with_fault(factory, case):
        if case.tuning:
            fail_once("upload")
        return create_job(factory, case)

    def check_outputs_with_fault(*arguments):
        fail_once("confirmation")
        return check_outputs(*arguments)

    monkeypatch.setattr(JobFactory, "create_job", create_job_with_fault)
    monkeypatch.setattr(Confirmer, "_check_outputs", check_outputs_with_fault)
    tuner.tune_model(
        tuner.TuningRequest(case, TuningObjective(), OutputDirectory(tmp_path / "tuned")),
        Device("pc"),
        device_fixtures.create_context(max_seconds=0.1),
    )
    assert injected_faults == ["upload", "confirmation"]
    result = json.loads((tmp_path / "tuned/tuning.json").read_text())["result"]
    assert any("injected confirmation failure" in note for note in result["notes"])
    assert result["output_error"] <= 1e-4
