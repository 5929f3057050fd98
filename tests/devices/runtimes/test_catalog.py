import subprocess
import sys

from devices.agent.backends import BACKENDS
from devices.runtimes.catalog import RUNTIMES
from tests.support import ROOT


def test_every_runtime_has_a_backend_and_every_backend_a_runtime():
    assert RUNTIMES.keys() == BACKENDS.keys()


def test_agent_runs_with_the_numpy_of_32_bit_bullseye():
    """NumPy 1.19 has no numpy.typing."""
    modules = "backends, evaluation, halide_backend, mobile_backends, tensors"
    source = f"import sys; sys.modules['numpy.typing'] = None; from devices.agent import {modules}"
    subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True)
