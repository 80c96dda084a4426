"""The processor that kernels are written for."""

import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from exjax_ir.errors import ExjaxError

MAX_THREADS = 128

# The features of x86-64 that kernels are tested with, by the lowest value of --xla_cpu_max_isa that allows them.
_X86_LEVELS = {
    "AVX2": ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "popcnt", "movbe"),
    "AVX512": ("avx512f", "avx512vl", "avx512dq", "avx512bw", "avx512cd"),
    "AVX512_VNNI": ("avx512vnni", "avxvnni"),
    "AVX512_BF16": ("avx512bf16", "avx512vbmi", "avx512vbmi2", "gfni"),
}


@dataclass(frozen=True)
class Cpu:
    """`triple`, `name` and `features` are LLVM's. A vector has `lanes` floats. Cache sizes are one core's, in bytes.

    Only `features` allow instructions, and `name` only orders them: a name alone would turn on all that such a core
    can have, such as SVE.

    `byte_dot` is the dtype that one instruction multiplies by int8, four to a lane: "uint8" with VNNI, "int8" with
    NEON's dot product, and otherwise empty.
    """

    triple: str
    name: str
    features: str
    lanes: int
    registers: int
    l1: int = 32 << 10
    l2: int = 512 << 10
    threads: int = 1
    byte_dot: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def baseline(self) -> str:
        """LLVM's name for the architecture without any feature."""
        return "x86-64" if self.is_x86 else "generic"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


def _turned_on(features: Iterable[str]) -> str:
    return ",".join(f"+{feature}" for feature in features)


AVX2 = Cpu("x86_64-unknown-linux-gnu", "x86-64-v3", _turned_on(_X86_LEVELS["AVX2"]), lanes=8, registers=16)
AVX512 = Cpu(
    AVX2.triple, "x86-64-v4", f"{AVX2.features},{_turned_on(_X86_LEVELS['AVX512'])}", lanes=16, registers=32, l2=1 << 20
)
NEON = Cpu("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32, l1=64 << 10, l2=1 << 20)
AVX_VNNI = replace(AVX2, features=f"{AVX2.features},+avxvnni", byte_dot="uint8")
AVX512_VNNI = replace(AVX512, features=f"{AVX512.features},+avx512vnni", byte_dot="uint8")
NEON_DOT = replace(NEON, features="+neon,+dotprod", byte_dot="int8")


def supported_host() -> Cpu:
    cpu = host()
    if isinstance(cpu, str):
        raise ExjaxError(f"Native kernels cannot run here: {cpu}. Compile with native=False.")
    return cpu


@functools.cache
def host() -> Cpu | str:
    """This machine's processor, or the reason why it is not supported."""
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        return str(error)

    triple, name, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    if os.name != "posix":
        return "the operating system is not Linux or macOS"
    if triple.startswith(("aarch64", "arm64")):
        like = NEON_DOT if "apple" in triple or "asimddp" in _read(Path("/proc/cpuinfo")) else NEON
        flags = like.features
    elif not triple.startswith("x86_64"):
        return f"the architecture is {triple}, not x86-64 or AArch64"
    else:
        usable = _usable_on_x86(features)
        if not {"avx2", "fma"}.issubset(usable):
            return "the processor lacks AVX2 and FMA, or --xla_cpu_max_isa rules them out"
        if "avx512f" in usable:
            like = AVX512_VNNI if "avx512vnni" in usable else AVX512
        else:
            like = AVX_VNNI if "avxvnni" in usable else AVX2
        flags = _turned_on(usable)
    caches = _cache_sizes()
    l1, l2 = caches.get(1, like.l1), caches.get(2, like.l2)
    return Cpu(triple, name, flags, like.lanes, like.registers, l1, l2, available_threads(), like.byte_dot)


def _usable_on_x86(features: Mapping[str, bool]) -> list[str]:
    """Those that are tested, that the machine reports, and that XLA_FLAGS allow."""
    limits = re.findall(r"--xla_cpu_max_isa=[\"']?(\w+)", os.environ.get("XLA_FLAGS", ""))
    limit = limits[-1].upper() if limits else ""
    if limit in ("SSE4_2", "AVX"):
        return []
    usable = []
    for level, names in _X86_LEVELS.items():
        usable += [name for name in names if features.get(name)]
        if level == limit:
            break
    # One part of AVX-512 turns on those that it builds on, so it is used whole or not at all.
    has_avx512 = all(f"avx512{part}" in usable for part in ("f", "vl", "dq", "bw"))
    return [name for name in usable if has_avx512 or not name.startswith("avx512")]


def available_threads() -> int:
    """How many threads can run at once, within the process's affinity and its control groups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *_quotas())


def _quotas(root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    for line in _read(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / part for part in (group, *group.parents)):
            old = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            limit = _read(folder / "cpu.max").split() or old
            if all(word.isdigit() for word in limit):
                yield math.ceil(int(limit[0]) / int(limit[1]))


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)K", _read(cache / "size"))
        if size and _read(cache / "type") != "Instruction":
            sizes[int(_read(cache / "level") or 0)] = int(size[1]) << 10
    return sizes


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
