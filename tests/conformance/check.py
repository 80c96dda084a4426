"""The check stage: run a recorded case through exjax and compare. Nothing here imports torch."""

import itertools
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

import exjax
from tests.conformance.ambiguity import RESOLVERS
from tests.conformance.compare import MismatchError, compare_types, compare_values, require
from tests.conformance.kernels_run import kernels_run
from tests.conformance.results import bundles_of, status_of
from tests.conformance.tolerances import Tolerance, tolerance
from tests.conformance.weights import input_choices, with_weights


class Sample:
    """The recorded arrays of one sample, by role."""

    def __init__(self, case, description, arrays):
        def by_position(role):
            prefix = f"{description['index']}.{role}."
            return {int(key.removeprefix(prefix)): a for key, a in arrays.items() if key.startswith(prefix)}

        self.case, self.description = case, description
        self.inputs, self.outputs = list(by_position("input").values()), list(by_position("output").values())
        self.written, self.cotangents, self.gradients = map(by_position, ("written", "cotangent", "gradient"))

    def resolve(self, outputs):
        if self.case.operator not in RESOLVERS:
            return outputs
        return RESOLVERS[self.case.operator](outputs, self.outputs, self.inputs, self.description["arguments"])

    @contextmanager
    def named_in_errors(self):
        try:
            yield
        except MismatchError as error:
            args, kwargs = self.description["arguments"]
            call = ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())])
            raise MismatchError(f"{error}, in sample {self.description['index']} ({call[:200]})") from None


def check(case, mode):
    """Return the kernels that ran, if every sample agrees. Raise `MismatchError`, or whatever exjax raises, if not."""
    return {kernel for bundle in bundles_of(case, mode) for kernel in check_bundle(case, mode, bundle)}


def check_bundle(case, mode, bundle):
    arrays = case.arrays()
    samples = [Sample(case, sample, arrays) for sample in case.info["samples"] if sample["index"] in bundle]
    try:
        with kernels_run() as kernels:
            _check_program(case.bundle(bundle), samples, mode)
    except exjax.ExjaxError as error:
        # Where the export's own assertions stop a program, its values must still be right.
        if status_of(error) == "refused" and (path := case.bundle(bundle, assertions=False)).exists():
            _check_program(path, samples, mode)
        raise
    return kernels


def _check_program(path, samples, mode):
    program = exjax.load(path)
    _check_own_dtypes(program, samples[0].case)
    if mode == "gradient":
        _check_gradients(program, samples)
        return
    for input_positions in input_choices(samples[0].case, mode):
        _check_forward(program, samples, mode, input_positions)


def _check_own_dtypes(program, case):
    """The importer casts a result that its kernel gives in another dtype, so no output would show that."""
    in_place = tuple(op.partition("_.")[0] + "." for op in case.info["ops"] if "_." in op)
    for cast in program.graph.nodes:
        source = cast.args["self"].node if cast.op == "aten._to_copy.default" else None
        if source and source.source.origin == cast.source.origin:
            require(source.op.startswith(in_place), f"the kernel of {source.op} gives {cast.args['self'].type}")


def _split(values, groups):
    """Undo the bundling: cut a flat list into lists as long as `groups`."""
    require(len(values) == sum(map(len, groups)), f"{len(values)} results, not {sum(map(len, groups))}")
    values = iter(values)
    return [list(itertools.islice(values, len(group))) for group in groups]


def _check_forward(program, samples, mode, input_positions):
    inputs = [[x.copy() for x in sample.inputs] for sample in samples]
    arguments = list(itertools.chain(*inputs))
    if input_positions is not None:
        is_weight = [i not in input_positions for sample in samples for i in range(len(sample.inputs))]
        program, arguments = with_weights(program, arguments, is_weight)
    outputs = exjax.compile(program)(*arguments)
    for sample, given, results in zip(samples, inputs, _split(outputs, [s.outputs for s in samples]), strict=True):
        with sample.named_in_errors():
            _compare_sample(sample, given, results, mode)


def _compare_sample(sample, inputs, outputs, mode):
    for i, (actual, expected) in enumerate(zip(outputs, sample.outputs, strict=True)):
        is_scalar = i in sample.description["scalars"]
        require(isinstance(actual, jax.Array) != is_scalar, f"output {i} is a {type(actual).__name__}")
        compare_types(np.asarray(actual), expected, f"output {i}")
    if sample.description["undefined"]:
        return
    with jax.enable_x64(True):
        outputs = sample.resolve([np.asarray(y) for y in outputs])
    for i, (actual, expected) in enumerate(zip(outputs, sample.outputs, strict=True)):
        compare_values(np.asarray(actual), expected, tolerance(sample.case, mode, expected.dtype), f"output {i}")
    for i, (actual, original) in enumerate(zip(inputs, sample.inputs, strict=True)):
        allowed = tolerance(sample.case, mode, original.dtype) if i in sample.written else Tolerance()
        compare_values(actual, sample.written.get(i, original), allowed, f"input {i} after the call")


def _check_gradients(program, samples):
    """Pull the recorded cotangents back through `to_jax`, in JAX's default mode, without 64-bit types."""
    apply, params, state = exjax.to_jax(program)

    def forward(variables, inputs):
        pairs = zip(variables, inputs, strict=True)
        outputs, _ = apply(params, state, *(own.get(i, x) for own, xs in pairs for i, x in enumerate(xs)))
        outputs = [s.resolve(ys) for s, ys in zip(samples, _split(outputs, [s.outputs for s in samples]), strict=True)]
        return [{i: ys[i] for i in sample.cotangents} for sample, ys in zip(samples, outputs, strict=True)]

    @jax.jit
    def backward(inputs, cotangents):
        variables = [{i: xs[i] for i in sample.gradients} for sample, xs in zip(samples, inputs, strict=True)]
        _, pull_back = jax.vjp(lambda variables: forward(variables, inputs), variables)
        # JAX's complex cotangents are the conjugates of PyTorch's.
        return jax.tree.map(jnp.conj, pull_back(jax.tree.map(jnp.conj, cotangents))[0])

    gradients = backward([sample.inputs for sample in samples], [sample.cotangents for sample in samples])
    for sample, actual in zip(samples, gradients, strict=True):
        with sample.named_in_errors():
            for i, expected in sample.gradients.items():
                expected = expected.astype(jax.dtypes.canonicalize_dtype(expected.dtype))
                allowed = tolerance(sample.case, "gradient", expected.dtype)
                compare_types(actual[i], expected, f"gradient {i}")
                compare_values(np.asarray(actual[i]), expected, allowed, f"gradient {i}")
