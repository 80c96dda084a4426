"""A processor or a JAX that the kernels do not know gives a reason, not a crash."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import llvmlite.binding as llvm
import pytest

from exjax_kernels.native.gemm.store import Output
from exjax_kernels.native.layers.normalization import Softmax
from exjax_kernels.native.runtime import cpu, ffi, launch, threads
from tests.native.harness import assembly

HEADER = "xla/ffi/api/c_api.h"


@contextlib.contextmanager
def uncached():
    with contextlib.ExitStack() as stack:
        for module, name in [(ffi, "_header"), (ffi, "struct"), (threads, "object_code"), (launch, "why_unavailable")]:
            stack.enter_context(mock.patch.object(module, name, functools.cache(getattr(module, name).__wrapped__)))
        yield


def reason_with_header(pattern, replacement):
    """As if jaxlib shipped another header, or none, than the one that its XLA was built with."""
    text, count = re.subn(pattern, replacement or "", Path(jax.ffi.include_dir(), HEADER).read_text(), count=1)
    assert count
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(jax.ffi, "include_dir", lambda: folder), uncached():
        if replacement is not None:
            Path(folder, HEADER).parent.mkdir(parents=True)
            Path(folder, HEADER).write_text(text)
        return launch.why_unavailable()


@pytest.mark.parametrize(
    ("pattern", "replacement", "reason"),
    [
        ("^", None, "No such file"),
        (r"(define XLA_FFI_API_MAJOR) \d+", r"\1 1", "has version"),
        (r"(define XLA_FFI_API_MINOR) \d+", r"\1 999", "version"),
        (r"(define XLA_FFI_API_MINOR) \d+", r"\1 0", "version"),
        (r"(struct XLA_FFI_Api \{[^}]*XLA_FFI_Api_Version api_version;)", r"\1 int64_t more;", "header says"),
        (r"(struct XLA_FFI_CallFrame \{[^}]*XLA_FFI_Args args;)", r"\1 int64_t more;", "header says"),
        (r"(struct XLA_FFI_CallFrame \{\s*size_t struct_size;)", r"\1 int64_t more;", "header says"),
        (r"(struct XLA_FFI_Metadata \{\s*size_t struct_size;)", r"\1 int64_t more;", "header says"),
        (r"struct XLA_FFI_CallFrame \{", "struct XLA_FFI_Frame {", "lacks"),
        (r"(struct XLA_FFI_Buffer \{[^}]*void\*) data;", r"\1 address;", "lacks data"),
    ],
    ids=["none", "major", "newer", "older", "api", "frame", "frame's start", "metadata", "type", "field"],
)
def test_an_unknown_interface_gives_a_reason(call, pattern, replacement, reason):
    assert reason in call(reason_with_header, pattern, replacement)


def describe(monkeypatch, triple, features, flags="", name="generic"):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: f"{triple}-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(dict.fromkeys(features.split(), True)))
    return cpu.host.__wrapped__()


AVX512 = "avx2 fma avx512f avx512vl avx512dq avx512bw"


@pytest.mark.parametrize(
    ("triple", "features", "flags", "lanes"),
    [
        ("x86_64", AVX512, "", 16),
        ("x86_64", AVX512, "--xla_cpu_max_isa=AVX2", 8),
        ("x86_64", "avx2 fma avx512f", "", 8),
        ("aarch64", "", "", 4),
    ],
)
def test_the_processor_sets_the_vectors(monkeypatch, triple, features, flags, lanes):
    host = describe(monkeypatch, triple, features, flags)
    assert (host.lanes, "+avx512" in host.features) == (lanes, lanes == 16)


@pytest.mark.parametrize(
    ("triple", "features", "flags", "reason"),
    [
        ("riscv64", "", "", "architecture"),
        ("x86_64", "avx2", "", "lacks AVX2 and FMA"),
        ("x86_64", AVX512, "--xla_cpu_max_isa=AVX", "rules them out"),
    ],
)
def test_an_unknown_processor_gives_a_reason(monkeypatch, triple, features, flags, reason):
    assert reason in describe(monkeypatch, triple, features, flags)


def assembly_for(monkeypatch, *description, **more):
    """Of a kernel with masked loads and stores, for which LLVM takes SVE or AVX-512 if it may."""
    host = describe(monkeypatch, *description, **more)
    monkeypatch.undo()
    return "".join(assembly(Softmax(shape, Output(shape), False, cpu=host)) for shape in [(5, 3), (5, 99)])


@pytest.mark.parametrize("name", ["neoverse-v1", "neoverse-v2", "neoverse-n2", "a64fx", "apple-m4"])
def test_the_name_of_a_core_does_not_turn_on_sve(monkeypatch, name):
    code = assembly_for(monkeypatch, "aarch64", "neon sve sve2 sme", name=name)
    assert re.search(r"\bv\d+\.4s", code)
    assert not re.search(r"\b(z\d+|p\d+|smstart)\b", code)


@pytest.mark.parametrize(("features", "flags"), [("avx2 fma avx512vnni", ""), (AVX512, "--xla_cpu_max_isa=AVX2")])
def test_the_name_of_a_core_does_not_turn_on_avx512(monkeypatch, features, flags):
    code = assembly_for(monkeypatch, "x86_64", features, flags, name="sapphirerapids")
    assert "%ymm" in code
    assert not re.search(r"%zmm|%k\d|\{1to", code)


@pytest.mark.parametrize(
    ("limit", "used"),
    [("AVX2", ""), ("AVX512", ""), ("AVX512_VNNI", "avx512vnni"), ("AMX_FP16", "avx512vnni avx512bf16")],
)
def test_only_features_that_are_tested_and_allowed_are_used(monkeypatch, limit, used):
    more = "avx512vnni avx512bf16 avx512fp16 avx10.1 avxvnniint8 amx-int8 egpr"
    host = describe(monkeypatch, "x86_64", f"{AVX512} {more}", f"--xla_cpu_max_isa={limit}")
    assert list(filter(host.has, more.split())) == used.split()
    assert bool(host.byte_dot) == bool(used)
