"""The engines. Each starts from its file and gives a function from NumPy inputs to a NumPy result."""

import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import models
from benchmarks.prepare import INT8_SCHEMES


def start_exjax(case, suffix=".pt2", **options):
    import exjax

    if case.name == models.DECODER:
        generator = exjax.Generator(exjax.load(case.path(".exjax")), **options)
        return lambda prompt: np.array(generator.generate(prompt, models.NEW_TOKENS))
    run = exjax.compile(exjax.load(case.path(suffix)), **options)
    return lambda *inputs: np.asarray(run(*inputs))


def start_torch(case, compiled=False):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # the same work as ours: float32 throughout
    torch.set_grad_enabled(False)
    module = case.module.to(device)
    module = torch.compile(module, options={"freezing": True}) if compiled else module
    return lambda *inputs: module(*(torch.from_numpy(array).to(device) for array in inputs)).cpu().numpy()


def start_onnxruntime(case, suffix=".onnx"):
    return onnx_session(case.path(suffix))


def onnx_session(path, threads=0):
    """Without `threads`, it chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    providers = [p for p in onnxruntime.get_available_providers() if p.startswith(("CUDA", "CPU"))]
    session = onnxruntime.InferenceSession(path, options, providers=providers)
    names = [input.name for input in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def start_openvino(case):
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # or it computes in bfloat16 where the CPU can
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(case.path(".onnx"), "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def start_executorch(case):
    import torch
    from executorch.runtime import Runtime

    method = Runtime.get().load_program(case.path(".pte")).load_method("forward")
    return lambda *inputs: method.execute(list(map(torch.from_numpy, inputs)))[0].numpy()


def import_torchax():
    """Its tables list the overloads for named tensors, which torch 2.13 has dropped. Another stands in for each."""
    from unittest import mock

    import torch

    find = torch._ops.OpOverloadPacket.__getattr__

    def find_any(packet, name):
        is_dropped = re.search("[Dd]imname|names", name) and name not in packet.overloads()
        return torch.ops.aten._version.default if is_dropped else find(packet, name)

    with mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", find_any):
        torchax = importlib.import_module("torchax")
        torchax.default_env()
    return torchax


def start_torchax(case):
    import jax

    weights, apply = import_torchax().extract_jax(case.module)
    jitted = jax.jit(apply)
    return lambda *inputs: np.asarray(jitted(weights, inputs))


@dataclass(frozen=True)
class Engine:
    """`files` are the suffixes that it needs, `modules` what must be installed. An inexact one is checked by cosine."""

    start: Callable
    files: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    models: tuple[str, ...] = (*models.MODELS, *models.OTHERS)
    exact: bool = True
    xla_flags: str = ""


WITH_DECODER = (*Engine.models, models.DECODER)
AVX2 = "--xla_cpu_max_isa=AVX2"  # the native kernels honour it too
BASELINE = "exjax, baseline"  # the same call, in another checkout
ONNX = ("onnxruntime", "onnxscript")
ENGINES = {
    "exjax": Engine(start_exjax, (".pt2",), models=WITH_DECODER),
    "exjax, no native": Engine(partial(start_exjax, native=False), (".pt2",), models=WITH_DECODER),
    "exjax, AVX2": Engine(start_exjax, (".pt2",), xla_flags=AVX2),
    "exjax, no native, AVX2": Engine(partial(start_exjax, native=False), (".pt2",), xla_flags=AVX2),
    BASELINE: Engine(start_exjax, (".pt2",)),
    "exjax, tuned": Engine(partial(start_exjax, tune=True), (".pt2",)),
    "exjax, from .pte": Engine(partial(start_exjax, suffix=".pte"), (".pte",), ("executorch",)),
    "exjax, int8": Engine(
        partial(start_exjax, suffix=".int8.exjax"), (".pt2", ".int8.exjax"), (), tuple(INT8_SCHEMES), False
    ),
    "eager": Engine(start_torch, models=WITH_DECODER),
    "torch.compile": Engine(partial(start_torch, compiled=True)),
    "onnxruntime": Engine(start_onnxruntime, (".onnx",), ONNX),
    "onnxruntime, int8": Engine(
        partial(start_onnxruntime, suffix=".int8.onnx"),
        (".onnx", ".int8.onnx"),
        ONNX,
        ("resnet50", "mobilenetv2", "minilm"),
        False,
    ),
    "openvino": Engine(start_openvino, (".onnx",), ("openvino", "onnxscript")),
    "executorch": Engine(start_executorch, (".pte",), ("executorch",)),
    "torchax": Engine(start_torchax, modules=("torchax",)),
}
FAST_PEERS = ("torch.compile", "onnxruntime", "openvino", "executorch")
