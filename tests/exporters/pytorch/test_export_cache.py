import os

import pytest

from exporters import sources
from exporters.model import ModelRequest
from exporters.pytorch.caching.store import ensure_export

EXPORTER_SOURCE = """
import os
from exporters.pytorch.importing import import_user_module

def export(source, request, directory):
    with import_user_module(source.path) as module:
        (directory / "value").write_text(str(module.make()))
    return os.getpid()
"""


@pytest.fixture
def export_function(tmp_path, tmp_path_factory, monkeypatch):
    """Return a function that exports net.py:make without torch, and returns its value and the exporter's PID."""
    library_directory = tmp_path_factory.mktemp("library") / "site-packages"
    library_directory.mkdir()
    (library_directory / "value_exporter.py").write_text(EXPORTER_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(library_directory))
    monkeypatch.chdir(tmp_path)

    def export(**options):
        request = ModelRequest("net.py:make", **options)
        directory, pid = ensure_export("value_exporter:export", sources.locate_source(request.source), request)
        return (directory / "value").read_text(), pid

    export.library_directory = library_directory
    return export


def test_export_is_reused_until_a_dependency_changes(tmp_path, export_function, monkeypatch):
    (tmp_path / "net.py").write_text(
        "import os, pathlib, parts\n"
        "def make(): return (parts.WIDTH + int(open('depth.txt').read()) + pathlib.Path('flag').exists()\n"
        "    + len(os.listdir('layers')) + int(os.environ.get('EXTRA_WIDTH', 0)))"
    )
    (tmp_path / "parts.py").write_text("WIDTH = 1")
    (tmp_path / "depth.txt").write_text("1")
    (tmp_path / "layers").mkdir()
    first_export = export_function()
    (tmp_path / "results.json").touch()
    assert export_function(batch=4) == first_export and first_export[0] == "2"
    for expected, (name, text) in enumerate(
        [("parts.py", "WIDTH = 2"), ("depth.txt", "2"), ("flag", ""), ("layers/a", "")], start=3
    ):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 0))
        assert export_function()[0] == str(expected)
    monkeypatch.setenv("EXTRA_WIDTH", "1")
    assert export_function()[0] == "7"


def test_changed_weights_or_packages_give_a_new_export(tmp_path, export_function):
    (tmp_path / "net.py").write_text("def make(): return 1")
    weights = tmp_path / "w.pt"
    weights.write_text("1")
    exports = {export_function(weights=weights), export_function(weights=weights)}
    weights.write_text("2")
    exports.add(export_function(weights=weights))
    (export_function.library_directory / "torch-99.dist-info").mkdir()
    assert len(exports | {export_function(weights=weights)}) == 3


@pytest.mark.parametrize("statement", ["import time", "import os; os.system('exit')", "open('log', 'w')"])
def test_untraceable_function_is_always_exported(tmp_path, export_function, statement):
    (tmp_path / "net.py").write_text(f"{statement}\ndef make(): return 1")
    assert export_function() != export_function()
