"""The benchmark's models with random weights, as `exjax.compile` runs them."""

import functools

import exjax
from benchmarks import models
from tests.devices.compiling.case import Case


def cases():
    for name in models.MODELS:
        for dtype in ("float32", "bfloat16"):
            yield Case(f"{name} {dtype}", functools.partial(_build, name, dtype), is_half=dtype == "bfloat16")


@functools.lru_cache(1)
def _module(name):
    return models.build(name, pretrained=False)


@functools.lru_cache(1)
def _program(name, dtype):
    """It casts the module itself, so float32 comes first."""
    import torch

    dtype = getattr(torch, dtype)
    inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in map(torch.from_numpy, models.inputs(name)))
    return exjax.from_torch(_module(name).to(dtype), inputs), inputs


def _build(name, dtype, accelerator):
    program, inputs = _program(name, dtype)
    with accelerator.building() as built:
        exjax.compile(program).warm_up(*inputs)
    return built
