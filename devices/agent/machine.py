"""Describes the hardware, operating system and interpreter that the agent runs on."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import platform
import re
import struct
import subprocess
import sys
import sysconfig

from . import lock, system
from .messages import MachineInfo

ARM_PARTS = {"0xb76": "ARM1176", "0xc07": "Cortex-A7", "0xd03": "Cortex-A53", "0xd08": "Cortex-A72"}
ARM_PARTS |= {"0xd05": "Cortex-A55", "0xd0b": "Cortex-A76", "0xd0c": "Neoverse-N1"}
# These name the cores of a mixed processor. Adding them to ARM_PARTS would change the ids of existing machines.
OTHER_ARM_PARTS = {"0xd04": "Cortex-A35", "0xd09": "Cortex-A73", "0xd0a": "Cortex-A75", "0xd41": "Cortex-A78"}
WINDOWS_AVX512F_FEATURE = 41  # PF_AVX512F_INSTRUCTIONS_AVAILABLE
X86_ARCHITECTURES = ("x86_64", "amd64", "i686")
POINTER_BITS = struct.calcsize("P") * 8


def describe_machine(disk_mb: float) -> MachineInfo:
    total_mb, available_mb = system.get_system_memory()
    is_x86 = platform.machine().lower() in X86_ARCHITECTURES
    flags = _read_x86_flags() if is_x86 else []
    return MachineInfo(
        id=compute_machine_id(),
        boot_id=read_boot_id(),
        lock_path=lock.get_lock_path(),
        board=read_board_name(),
        cpu=_describe_mixed_cores() or _read_cpu_name(),
        cores=system.count_usable_cores(),
        bits=POINTER_BITS,
        system=sys.platform,
        arch=read_architecture(),
        glibc=_read_glibc_version(),
        os=_describe_operating_system(),
        python=platform.python_version(),
        memory_mb=total_mb,
        available_mb=available_mb,
        disk_mb=disk_mb,
        channel_block=16 if "avx512f" in flags else 8 if is_x86 else 4,
        # Without VNNI, x86 adds pairs of int8 products in 16 bits, which full-range weights overflow.
        int8_overflows=is_x86 and not any(flag.endswith("vnni") for flag in flags),
        emulated=_is_emulated(),
        cpu_features=read_cpu_features(),
        macos_version=platform.mac_ver()[0] or None,
    )


def read_architecture() -> str:
    """Return the interpreter's architecture. uname gives the kernel's, which is 64-bit under many 32-bit systems."""
    return (sysconfig.get_config_var("MULTIARCH") or "").split("-")[0] if system.LINUX else platform.machine()


def read_cpu_features() -> list[str]:
    """Return the processor's instruction set extensions. NEON is "neon" also where a 64-bit kernel says "asimd"."""
    cpuinfo = system.read_fields("/proc/cpuinfo")
    features = (cpuinfo.get("flags") or cpuinfo.get("Features", "")).split()
    return ["neon" if feature == "asimd" else feature for feature in features]


def compute_machine_id() -> str:
    # The board's serial number is preferred: it survives a reinstallation, and is not copied with an SD card.
    cpuinfo = system.read_fields("/proc/cpuinfo")
    serial = cpuinfo.get("Serial", "").strip("0")
    serial = serial or system.read_text("/etc/machine-id") or platform.node()
    # On ARM, `model name` depends on the kernel, whereas `CPU part` is read from a hardware register.
    part = cpuinfo.get("CPU part")
    cpu = ARM_PARTS.get(part, part) if part else _read_cpu_name()
    return hashlib.sha256(repr((serial, read_board_name(), cpu, POINTER_BITS)).encode()).hexdigest()[:16]


def read_boot_id() -> str:
    return system.read_text("/proc/sys/kernel/random/boot_id") or platform.node()


def read_board_name() -> str | None:
    return system.read_text("/sys/firmware/devicetree/base/model")


def _read_cpu_name() -> str | None:
    cpuinfo = system.read_fields("/proc/cpuinfo")
    return ARM_PARTS.get(cpuinfo.get("CPU part", "")) or cpuinfo.get("model name") or platform.processor() or None


def _describe_mixed_cores() -> str | None:
    """Return a name such as "4x Cortex-A55 + 4x Cortex-A76", or None if all cores have one type."""
    counts = collections.Counter(re.findall(r"^CPU part\s*: (\S+)", system.read_text("/proc/cpuinfo") or "", re.M))
    names = ARM_PARTS | OTHER_ARM_PARTS
    groups = [f"{count}x {names.get(part, f'part {part}')}" for part, count in counts.items()]
    return " + ".join(groups) if len(groups) > 1 else None


def _read_x86_flags() -> list[str]:
    """Return the known feature flags. Windows does not report VNNI, so int8 weights get the safe range there."""
    if sys.platform == "win32":
        import ctypes

        return ["avx512f"] if ctypes.windll.kernel32.IsProcessorFeaturePresent(WINDOWS_AVX512F_FEATURE) else []
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.leaf7_features"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.lower().split()
    return system.read_fields("/proc/cpuinfo").get("flags", "").split()


def _read_glibc_version() -> str | None:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    return None


def _describe_operating_system() -> str:
    name = system.read_fields("/etc/os-release", "=").get("PRETTY_NAME", "").strip('"')
    return ", ".join(filter(None, (name, f"{platform.system()} {platform.release()}")))


def _is_emulated() -> bool:
    # qemu-user removes itself from /proc/self/maps, but not from /proc/thread-self/maps.
    maps = system.read_text("/proc/thread-self/maps") or ""
    return "/qemu-" in maps or "/rosetta" in maps
