"""The processors that the compiler generates code for."""

from collections.abc import Collection
from dataclasses import dataclass

from exporters.errors import ExportError


@dataclass(frozen=True)
class Target:
    name: str
    arch: str  # as the device's interpreter reports it
    features: tuple[str, ...]  # the flags in /proc/cpuinfo of every extension that the generated code may use
    halide_target: str
    linker_target: str
    lane_count: int  # float32 values per vector register
    register_count: int  # for a block's sums and operands; LLVM needs the others to avoid spills
    max_unrolled_products: int = 40  # vector multiplications in a fully unrolled loop

    @property
    def is_arm(self) -> bool:
        return self.arch != "x86_64"


_SSE4 = ("pni", "ssse3", "sse4_1")
_AVX2 = (*_SSE4, "sse4_2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512cd", "avx512vl", "avx512bw", "avx512dq")
_HALIDE_AVX2 = "x86-64-linux-sse41-avx-avx2-fma-f16c"
_X86_LINKER = "x86_64-linux-gnu.2.17"

TARGETS = {  # in order of preference
    target.name: target
    for target in (
        Target("avx512", "x86_64", _AVX512, f"{_HALIDE_AVX2}-avx512-avx512_skylake", _X86_LINKER, 16, 28),
        Target("avx2", "x86_64", _AVX2, _HALIDE_AVX2, _X86_LINKER, 8, 12),
        Target("sse4", "x86_64", _SSE4, "x86-64-linux-sse41", _X86_LINKER, 4, 12),
        Target("arm64", "aarch64", ("neon",), "arm-64-linux", "aarch64-linux-gnu.2.17", 4, 32, 120),
        Target("armhf", "arm", ("neon",), "arm-32-linux", "arm-linux-gnueabihf.2.17", 4, 13),
    )
}


def select_target(arch: str, features: Collection[str], has_glibc: bool) -> Target:
    """Return the fastest target that a processor supports. Raises ExportError if there is none."""
    for target in TARGETS.values():
        if has_glibc and target.arch == arch and set(target.features).issubset(features):
            return target
    raise ExportError(
        f"halide cannot compile for this {arch or 'unknown'} system: it needs Linux with glibc, on x86-64 with SSE4.1 "
        "or on ARM with NEON; use another --runtime"
    )
