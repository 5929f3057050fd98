import os

from exporters import cache
from exporters.compiler import build
from exporters.compiler.targets import TARGETS
from exporters.model import Counts, Model, ModelMetadata, ModelRequest
from harness import cache_eviction
from harness.cases.batch_estimate import describe_slow_default_batch
from tests.support import run_bench


def test_eviction_is_lru_and_spares_user_files_and_running_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_BENCH_CACHE", str(tmp_path))
    new, old = (
        cache.ensure_file(cache.get_entry_directory("zoo", key), "f", lambda path: path.write_bytes(b"x" * 1000))
        for key in "ab"
    )
    for path in old.parent.iterdir():
        os.utime(path, (1, 1))
    user_directory = tmp_path / "zoo" / ("a" * 32)
    user_directory.mkdir()
    (user_directory / "notes").write_text("user data")
    cache_eviction.register_command(tmp_path)
    assert "another bench command" in run_bench("cache", "clean", cwd=tmp_path, code=2).stderr
    assert old.exists()
    cache_eviction.enforce_limit(tmp_path, 1500)
    assert new.exists() and not old.exists()
    assert "limit is 10 GB" in run_bench("cache", cwd=tmp_path).stdout
    run_bench("cache", "clean", cwd=tmp_path)
    assert not new.exists() and (user_directory / "notes").exists()


def test_linker_cache_is_counted_and_cleaned(tmp_path, monkeypatch):
    root = tmp_path / "cache"
    monkeypatch.setenv("EDGE_BENCH_CACHE", str(root))
    (tmp_path / "ziglang.py").write_text(
        "import os, pathlib\n"
        "for name in ('ZIG_GLOBAL_CACHE_DIR', 'ZIG_LOCAL_CACHE_DIR'):\n"
        "    directory = pathlib.Path(os.environ[name], 'o', name)\n"
        "    directory.mkdir(parents=True)\n"
        "    (directory / 'libc.a').write_bytes(bytes(5000))\n"
    )
    build._link_library(tmp_path / "network.o", next(iter(TARGETS.values())), tmp_path, tmp_path / "network.so")
    (root / "linker/notes").write_text("user data")
    (entry,) = cache_eviction.list_entries(root)
    assert entry.directory.parent.name == "linker" and entry.size_bytes >= 10_000
    assert cache_eviction.evict_entries(root, 0) == entry.size_bytes
    assert list((root / "linker").iterdir()) == [root / "linker/notes"]


def test_version_and_shell_completion(tmp_path):
    assert run_bench("--version", cwd=tmp_path).stdout.startswith("edge-bench 0.")
    env = {"_BENCH_COMPLETE": "complete_bash", "COMP_WORDS": "bench ca", "COMP_CWORD": "1"}
    assert run_bench(cwd=tmp_path, env=env).stdout.split() == ["cache"]


def test_estimate_applies_only_to_a_slow_default_batch():
    large, small = (Model("m", "", "", {}, (), 128, True, Counts(macs, 0, 0), ModelMetadata()) for macs in (10**9, 9))
    assert "128 GMACs" in describe_slow_default_batch(ModelRequest("m"), large)
    assert describe_slow_default_batch(ModelRequest("m", batch=128), large) is None
    assert describe_slow_default_batch(ModelRequest("m"), small) is None
