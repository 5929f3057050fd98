import dataclasses
import hashlib
import zipfile

import pytest

from devices.agent import machine, system
from devices.runtimes.wheels import fetch_wheels


def test_mixed_cores_are_named_without_changing_the_id(monkeypatch):
    cpuinfo = "CPU part\t: 0xd05\n" * 4 + "CPU part\t: 0xd0b\n" * 4 + "Serial\t: abc\n"
    read_text = system.read_text
    monkeypatch.setattr(system, "read_text", lambda path: cpuinfo if path == "/proc/cpuinfo" else read_text(path))
    info = machine.describe_machine(0)
    assert info.cpu == "4x Cortex-A55 + 4x Cortex-A76"
    assert info.id == hashlib.sha256(repr(("abc", info.board, "Cortex-A76", 64)).encode()).hexdigest()[:16]


def compute_id_from_cpuinfo(monkeypatch, cpuinfo):
    files = {"/proc/cpuinfo": cpuinfo, "/etc/machine-id": "abc"}
    monkeypatch.setattr(system, "read_text", files.get)
    return machine.compute_machine_id()


@pytest.mark.parametrize("part", ["0xd04", "0xd09", "0xd40"])
def test_arm_id_does_not_depend_on_the_kernel(monkeypatch, part):
    model_lines = ("", "model name\t: ARMv8 Processor rev 2 (v8l)\n", "model name\t: Amlogic S922X rev c\n")
    (machine_id,) = {compute_id_from_cpuinfo(monkeypatch, f"{line}CPU part\t: {part}\n") for line in model_lines}
    assert machine_id != compute_id_from_cpuinfo(monkeypatch, "CPU part\t: 0xd41\n")


@pytest.mark.parametrize(
    ("cpuinfo", "cpu_name"),
    [
        ("model name\t: ARMv6-compatible processor rev 7 (v6l)\nCPU part\t: 0xb76", "ARM1176"),
        ("model name\t: ARMv7 Processor rev 5 (v7l)\nCPU part\t: 0xc07", "Cortex-A7"),
        ("model name\t: ARMv7 Processor rev 4 (v7l)\nCPU part\t: 0xd03", "Cortex-A53"),
        ("CPU part\t: 0xd08", "Cortex-A72"),
        ("CPU part\t: 0xd0b", "Cortex-A76"),
        ("model name\t: AMD EPYC 7B13", "AMD EPYC 7B13"),
    ],
)
def test_ids_of_raspberry_pis_and_pcs_match_stored_results(monkeypatch, cpuinfo, cpu_name):
    expected_id = hashlib.sha256(repr(("abc", None, cpu_name, 64)).encode()).hexdigest()[:16]
    assert compute_id_from_cpuinfo(monkeypatch, cpuinfo) == expected_id


def test_x86_without_cpuinfo_is_not_tuned_as_arm(monkeypatch):
    read_text = system.read_text
    monkeypatch.setattr(system, "read_text", lambda path: None if path == "/proc/cpuinfo" else read_text(path))
    monkeypatch.setattr(machine.platform, "machine", lambda: "AMD64")
    info = machine.describe_machine(0)
    assert (info.channel_block, info.int8_overflows) == (8, True)


def test_mac_gets_wheels_for_its_macos_version(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    path = tmp_path / "sample-1.0-py3-none-macosx_15_0_arm64.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        wheel.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("sample-1.0.dist-info/RECORD", "")
    mac = dataclasses.replace(machine.describe_machine(0), system="darwin", arch="arm64", macos_version="15.2.1")
    assert fetch_wheels([str(path)], mac, tmp_path, print).title == "sample 1.0"
