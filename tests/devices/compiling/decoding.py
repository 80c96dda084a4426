"""A generator's steps, and its sampler."""

import functools

import jax
import numpy as np

import exjax
from exjax.generation.model import Capacity
from exjax.generation.steps import Numbers
from tests.devices.compiling import language_models
from tests.devices.compiling.case import Case

_PROGRAMS = {
    "float32": ("llama", "float32", None),
    "bfloat16": ("llama", "bfloat16", None),
    "int8": ("llama", "bfloat16", "int8-weights"),
    "int4": ("llama", "bfloat16", "int4-weights"),
    "experts": ("mixtral", "bfloat16", None),
    "experts int4": ("mixtral", "bfloat16", "int4-weights"),
}
# Rows, and the positions that each has room for. cuDNN serves the longer caches in a half type.
_CACHES = (1, 512), (1, 8192), (8, 4096)
_CHUNK = 256  # of a prompt
_VOCABULARY = 128256


def cases():
    for name, program in _PROGRAMS.items():
        config = language_models.CONFIGS[program[0]]
        is_half = program[1] == "bfloat16"
        step = functools.partial(Case, is_half=is_half, may_loop=False)
        for rows, capacity in _CACHES:
            sizes = {"cache": rows * config["num_key_value_heads"] * capacity * config["head_dim"]}
            sizes["weight"] = _weight_size(config)
            build = functools.partial(_build, program, build_step, rows, capacity)
            yield step(f"{name} {rows}x{capacity}", build, sizes=sizes, needs_cudnn=is_half and capacity > 512)
        yield step(
            f"{name} prompt", functools.partial(_build, program, build_step, 1, 4096, _CHUNK), needs_cudnn=is_half
        )
    for rows in (1, 8):
        yield Case(f"sampler {rows}", functools.partial(_build, program, _build_sampler, rows), may_loop=False)


def _weight_size(config):
    """Of a stack of experts, or else of the queries' weight."""
    experts = config.get("num_local_experts")
    return config["hidden_size"] * (experts * config["intermediate_size"] if experts else config["hidden_size"])


@functools.lru_cache(1)
def _program(kind, dtype, scheme):
    program = language_models.converted(kind, dtype, True)
    return exjax.quantize(program, scheme=scheme, report=None) if scheme else program


@functools.lru_cache(1)
def _generator(program, accelerator):
    return exjax.Generator(_program(*program))


def _build(program, prepare, *arguments):
    *sizes, accelerator = arguments
    with accelerator.building() as built:
        prepare(_generator(program, accelerator)._model, *sizes)
    return built


def build_step(model, rows, capacity, tokens=1):
    cache, source, state, _ = model._shapes(rows, Capacity(capacity, 0))
    inputs = {"tokens": np.empty((rows, tokens), np.int32), "packed": Numbers(0, 0, 0).packed(rows)}
    model._step(tokens).prepare(**inputs, cache=cache, state=state, source=source)


def _build_sampler(model, rows):
    logits = jax.ShapeDtypeStruct((rows, _VOCABULARY), np.float32)
    seeds, options = np.empty((rows, 4), np.uint32), np.empty(3, np.float32)
    model._functions["sample"].prepare(logits=logits, seeds=seeds, options=options)
