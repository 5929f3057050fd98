import pytest

from exporters.errors import ModelError
from exporters.model import ModelRequest
from exporters.zoo import catalog
from harness.cases import suites
from harness.cases.suites import Budget, SuiteEntry

SUITE = """\
models:
  munet:
  small: iotnet-3-2-k0.50
  no:
    source: net.py:make
    batch: 4
    shape: {x: 1x3x8x8, h: [2, 1, 16]}
    input: sr=16000
    weights: w.pt
    threshold: 5%
    budgets:
      memory_mb: 300
      pi3: {ms_per_image: 2.5}
"""


@pytest.mark.parametrize("content", [SUITE, "\ufeff" + SUITE.replace("\n", "\r\n\r\n").replace("batch", "Batch")])
def test_suite_file_resolves_paths_relative_to_its_directory(tmp_path, content):
    (tmp_path / "net.py").write_text("def make(): pass")
    (tmp_path / "w.pt").touch()
    (tmp_path / "suite.yaml").write_bytes(content.encode())
    shapes = {"x": (1, 3, 8, 8), "h": (2, 1, 16)}
    function_request = ModelRequest(f"{tmp_path}/net.py:make", "no", 4, shapes, {"sr": "16000"}, tmp_path / "w.pt")
    assert suites.load_suite(tmp_path / "suite.yaml") == [
        SuiteEntry(ModelRequest("munet", "munet")),
        SuiteEntry(ModelRequest("iotnet-3-2-k0.5", "small")),
        SuiteEntry(function_request, 0.05, {"pi3": Budget(ms_per_image=2.5), "*": Budget(memory_mb=300)}),
    ]


@pytest.mark.parametrize("text", ["models: [munet, gapcnn]", "- munet\n- {source: gapcnn}"])
def test_suite_file_accepts_list_of_models(tmp_path, text):
    (tmp_path / "suite.yaml").write_text(text, encoding="utf-8")
    assert [entry.request.source for entry in suites.load_suite(tmp_path / "suite.yaml")] == ["munet", "gapcnn"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modles: []", "line 1: unknown key 'modles'; did you mean 'models'"),
        ("models:\n  munet:\n    bacth: 1", "line 3: unknown key 'bacth'; did you mean 'batch'"),
        ("models:\n  munet:\n  munet:", "line 3: 'munet' is specified twice"),
        ("models:\n- munet\n- MUNet", "line 3: two models are named 'munet'"),
        ("models:\n  a: munte", "line 2: unknown model 'munte'; did you mean 'munet'"),
        ("models:\n  a: gone.onnx", "line 2: .*gone.onnx does not exist"),
        ("models:\n  munet:\n    threshold: 0.05", "line 3: threshold '0.05' is not a percentage"),
        ("models:\n  munet:\n    batch: 0", "line 3: batch '0'"),
        ("models:\n  munet:\n    budgets: {ms: 1}", "line 3: unknown key 'ms'"),
        ("models:\n  munet:\n    budgets: {pc: {memory_mb: nan}}", "line 3: budget 'nan'"),
        ("models:\n\tmunet:", "line 2: not valid YAML"),
        ("models:\n  a: munet\n  b:\u00a0munet\n  c: munet", "no-break space .* in line 3"),
        ("", "names no models"),
    ],
)
def test_suite_error_names_line_and_closest_match(tmp_path, text, message):
    (tmp_path / "suite.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ModelError, match=message):
        suites.load_suite(tmp_path / "suite.yaml")


def test_builtin_suites_use_canonical_names_and_suggest_closest_match():
    for name in catalog.SUITES:
        sources = [entry.request.source for entry in suites.load_suite(name.upper())]
        assert sources == [catalog.get_zoo_spec(source).name for source in sources] != []
    with pytest.raises(ModelError, match="did you mean 'table14'"):
        suites.load_suite("tabel14")


def test_option_parsers_accept_case_and_whitespace_variants():
    assert suites.parse_shapes(["1X3x8", "input:0 = [1, 3]"]) == {"": (1, 3, 8), "input:0": (1, 3)}
    assert suites.parse_values(["a=-1..1", "b=True"]) == {"a": "-1..1", "b": "True"}
    assert suites.parse_threshold("2.5 %") == 0.025


@pytest.mark.parametrize("options", [["x=1x-3"], ["x=1x0.5"], ["x=1xSIZE"], ["x="], ["x=1", "x=2"]])
def test_invalid_shape_is_rejected(options):
    with pytest.raises(ModelError, match="shape"):
        suites.parse_shapes(options)


@pytest.mark.parametrize("option", ["x=5..1", "x=0...5", "x=nan", "x=0-255", "x=gone.npy"])
def test_invalid_value_is_rejected(option):
    with pytest.raises(ModelError, match=option[2:]):
        suites.parse_values([option])
