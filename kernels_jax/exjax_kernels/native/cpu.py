"""The processor that kernels are written for."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from exjax_ir.errors import ExjaxError

MAX_THREADS = 128


@dataclass(frozen=True)
class Cpu:
    """`triple`, `name` and `features` are LLVM's. A vector has `lanes` floats. Cache sizes are one core's, in bytes.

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

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


AVX2 = Cpu("x86_64-unknown-linux-gnu", "x86-64-v3", "", lanes=8, registers=16)
AVX512 = Cpu("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512bw", lanes=16, registers=32, l2=1 << 20)
NEON = Cpu("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32, l1=64 << 10, l2=1 << 20)
AVX_VNNI = replace(AVX2, features="+avxvnni", byte_dot="uint8")
AVX512_VNNI = replace(AVX512, features="+avx512bw,+avx512vnni", byte_dot="uint8")
NEON_DOT = replace(NEON, features="+neon,+dotprod", byte_dot="int8")

_chosen: ContextVar[Cpu | None] = ContextVar("cpu", default=None)


def current() -> Cpu:
    """The processor for new kernels and packings: the host, except under `using`."""
    cpu = _chosen.get() or host()
    if isinstance(cpu, str):
        raise ExjaxError(f"Native kernels cannot run here: {cpu}. Compile with native=False.")
    return cpu


@contextlib.contextmanager
def using(cpu: Cpu) -> Iterator[None]:
    token = _chosen.set(cpu)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def host() -> Cpu | str:
    """This machine's processor, or the reason why it is not supported."""
    import llvmlite.binding as llvm

    triple, name, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    limits = re.findall(r"--xla_cpu_max_isa=[\"']?(\w+)", os.environ.get("XLA_FLAGS", ""))
    limit = limits[-1].upper() if limits else ""
    if os.name != "posix":
        return "the operating system is not Linux or macOS"
    if triple.startswith(("aarch64", "arm64")):
        like = NEON_DOT if "apple" in triple or "asimddp" in _read(Path("/proc/cpuinfo")) else NEON
        flags = like.features
    elif not triple.startswith("x86_64"):
        return f"the architecture is {triple}, not x86-64 or AArch64"
    elif not (features.get("avx2") and features.get("fma")) or limit in ("SSE4_2", "AVX"):
        return "the processor lacks AVX2 and FMA, or --xla_cpu_max_isa rules them out"
    elif all(features.get(f"avx512{part}") for part in ("f", "vl", "dq", "bw")) and limit != "AVX2":
        like, flags = AVX512_VNNI if features.get("avx512vnni") else AVX512, features.flatten()
    else:
        masked = ("avx512", "avx10", "amx", *(["avxvnni"] if limit == "AVX2" else []))
        features.update({feature: False for feature in features if feature.startswith(masked)})
        like, flags = AVX_VNNI if features.get("avxvnni") else AVX2, features.flatten()
    caches = _cache_sizes()
    l1, l2 = caches.get(1, like.l1), caches.get(2, like.l2)
    return Cpu(triple, name, flags, like.lanes, like.registers, l1, l2, available_threads(), like.byte_dot)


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
