from typing import Literal

import pytest
from pydantic import BaseModel

from reports.errors import ResultsError
from reports.results.versioned_file import load_versioned_file


class ExampleManifest(BaseModel):
    format: Literal["example"] = "example"
    version: Literal[1] = 1
    count: int


def load_manifest(directory, text):
    path = directory / "manifest.json"
    path.write_text(text, encoding="utf-8-sig")
    return load_versioned_file(path, ExampleManifest, "manifest", "bench example")


def test_loader_parses_supported_version(tmp_path):
    assert load_manifest(tmp_path, '{"format": "example", "version": 1, "count": 3}').count == 3


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"format": "example", "version": 2, "count": 3}', "newer format version 2"),
        ('{"format": "other", "version": 1, "count": 3}', "not an edge-bench manifest.*`bench example`"),
        ('{"count": 3}', "not an edge-bench manifest"),
        ('{"format": "example", "version": 1}', "damaged at count.*`bench example`"),
    ],
)
def test_loader_error_names_cause(tmp_path, text, expected_message):
    with pytest.raises(ResultsError, match=expected_message):
        load_manifest(tmp_path, text)
