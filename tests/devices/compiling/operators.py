"""The conformance slice of `make test`, which reaches every kernel."""

import functools
import itertools

import jax
import numpy as np

import exjax
from exjax_ir.graph import DELEGATE, is_tensor
from tests.conformance.check import Sample
from tests.conformance.results import bundles_of
from tests.conformance.slice import read_slice, recording_in_slice
from tests.conformance.weights import input_choices, with_weights
from tests.devices.compiling.case import Case

_REFUSED_ON_A_TPU = {"linalg.eig", "linalg.eigvals", "hash_tensor"}


def cases():
    for mode, name in read_slice():
        build, has_doubles = (functools.partial(function, mode, name) for function in (_build, _has_doubles))
        is_half, is_refused = mode in ("float16", "bfloat16"), name in _REFUSED_ON_A_TPU
        yield Case(f"{mode} {name}", build, is_half, has_doubles=has_doubles, is_refused_on_a_tpu=is_refused)


@functools.lru_cache(1)
def _bundles(mode, name):
    """Each of the case's programs, with its samples."""
    case = recording_in_slice(mode, name)
    arrays, samples = case.arrays(), case.info["samples"]
    return [
        (exjax.load(case.bundle(bundle)), [Sample(case, each, arrays) for each in samples if each["index"] in bundle])
        for bundle in bundles_of(case, mode)
    ]


def _has_doubles(mode, name):
    graphs = [program.graph for program, _ in _bundles(mode, name)]
    values = [value for graph in graphs for value in graph.inputs]
    values += [value for graph in graphs for node in graph.walk() for value in node.outputs]
    return any(value.tensor.dtype in (np.float64, np.complex128) for value in values if is_tensor(value))


def _build(mode, name, accelerator):
    built = []
    for program, samples in _bundles(mode, name):
        inputs = [x.copy() for sample in samples for x in sample.inputs]
        if mode == "gradient":
            built.append(_gradient(accelerator, program, inputs))
            continue
        for positions in input_choices(samples[0].case, mode):
            is_weight = [positions is not None and i not in positions for s in samples for i in range(len(s.inputs))]
            built += _forward(accelerator, *with_weights(program, inputs, is_weight))
    return built


def _forward(accelerator, program, inputs):
    with accelerator.building() as built:
        run = exjax.compile(program)
        ops = [node.op for node in run.program.graph.nodes]
        if ops == [DELEGATE]:
            run.warm_up(*inputs)
            return built
    if not ops:  # all was folded, which the device would have had to compute
        with jax.enable_x64(True):
            apply, params, state = exjax.to_jax(program, platform=accelerator.platform)
            return [accelerator.build(lambda params, state: apply(params, state, *inputs)[0], params, state)]
    # What follows an op on the host has shapes that only running the program tells.
    with accelerator.building(runs=True) as built:
        exjax.compile(program)(*inputs)
    return built


def _gradient(accelerator, program, inputs):
    apply, params, state = exjax.to_jax(program, platform=accelerator.platform)
    is_variable = [np.issubdtype(x.dtype, np.inexact) for x in inputs]

    def forward(*variables):
        given = iter(variables)
        return apply(params, state, *(next(given) if flag else x for x, flag in zip(inputs, is_variable)))[0]

    def gradient(*variables):
        results, pull_back = jax.vjp(forward, *variables)
        return pull_back(results)

    return accelerator.build(gradient, *itertools.compress(inputs, is_variable))
