"""Every key of the stored formats. Users' files and scripts depend on these names; a change needs a migration."""

import json

import pytest

from harness.cases.tuned_directory import TuningManifest
from reports.results.records import Results
from reports.views.verdicts import ModelMeasurement, Verdict, render_verdicts

HEALTH_KEYS = "temp_c clock_mhz throttle_bits swap_mb other_load power_w paging"
MEASUREMENT_KEYS = "model runtime batch threads flops ms_per_image memory_mb"

# Each mapping gives the space-separated keys of the object at a dotted path.
RESULTS_KEYS = {
    "": "format version tool_version command rows",
    "rows": """
        model model_hash inputs variant family width dataset fidelity trained published macs flops params
        device label machine runtime runtime_version provider batch threads settings date commit
        status message unfinished optional warnings spoiled stopped
        ms_per_image ms_low ms_high levelled_error comparison memory_mb peak_mb peak_gmacs health
        optional call_ms_p50 call_ms_p95 call_ms_p99 steady_call_count steady_call_ms load_ms first_call_ms file_mb
        power_w idle_power_w mj_per_image power_source
        process_count ms_best images_per_second relative relative_low relative_high
        accuracy accuracy_data output_error top1_agreement processes
    """,
    "rows.published": "paper flops flops_unit accuracy memory_mb pi_ms pc_ms",
    "rows.machine": "id board cpu cores bits os python memory_mb emulated",
    "rows.health": HEALTH_KEYS,
    "rows.processes": "slices",
    "rows.processes.slices": "round at samples health dropped",
    "rows.processes.slices.health": HEALTH_KEYS,
}
TUNING_KEYS = {
    "": "format version plain weights result",
    "plain": "path sha256 batch shapes ranges arrays",
    "result": """
        model variant device machine_id emulated runtime_version batch threads tried kept_plain changes
        plain tuned speedup speedup_low speedup_high output_error top1_agreement notes
    """,
    "result.plain": "ms_per_image memory_mb",
    "result.tuned": "ms_per_image memory_mb",
}
VERDICT_KEYS = """
    model device verdict threshold change change_low change_high pairs reasons warnings emulated old new
"""


def collect_schema_keys(node, definitions, path=()):
    """Return the set of keys of each object in the JSON schema `node`, by dotted path."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    keys = {".".join(path): set(node["properties"])} if "properties" in node else {}
    for name, child in node.get("properties", {}).items():
        keys |= collect_schema_keys(child, definitions, (*path, name))
    for child in [node["items"]] if "items" in node else node.get("anyOf", []):
        keys |= collect_schema_keys(child, definitions, path)
    return keys


@pytest.mark.parametrize("mode", ["validation", "serialization"])
@pytest.mark.parametrize(
    ("model", "expected_keys"), [(Results, RESULTS_KEYS), (TuningManifest, TUNING_KEYS)], ids=["results", "tuning"]
)
def test_stored_file_has_expected_keys(model, expected_keys, mode):
    # Writing uses field names unless the model sets serialize_by_alias; reading always uses aliases.
    by_alias = mode == "validation" or model.model_config.get("serialize_by_alias", False)
    schema = model.model_json_schema(mode=mode, by_alias=by_alias)
    actual_keys = collect_schema_keys(schema, schema["$defs"])
    assert actual_keys == {path: set(keys.split()) for path, keys in expected_keys.items()}


def test_verdict_json_has_expected_keys():
    measurement = ModelMeasurement(model="net")
    verdict = Verdict(model="net", device="pc", verdict="pass", threshold=5, old=measurement, new=measurement)
    (document,) = json.loads(render_verdicts([verdict], "json"))
    assert set(document) == set(VERDICT_KEYS.split())
    assert set(document["old"]) == set(document["new"]) == set(MEASUREMENT_KEYS.split())
