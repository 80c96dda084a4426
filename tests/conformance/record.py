"""The record stage: export samples of PyTorch's OpInfo database, and keep what eager PyTorch returns for them."""

import json
import random
import zlib
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.opinfo.core import DecorateInfo
from torch.utils import _pytree as pytree

from tests.conformance.exporting import copy, describe, export, save_without_assertions, to_numpy
from tests.conformance.extra_core import CORE_OVERLOADS
from tests.conformance.extra_other import OTHER_OVERLOADS
from tests.conformance.modes import EVERY_SAMPLE, ONE_OF_EACH_FORM, SAMPLES_DRAWN
from tests.conformance.own_samples import aliases_of
from tests.conformance.results import has_known_failure

SAMPLES_PER_BUNDLE = 20
OPERATORS = {op.full_name: op for op in [*database.op_db, *CORE_OVERLOADS, *OTHER_OVERLOADS]}
OPERATORS |= {name: alias for op in database.op_db for name, alias in aliases_of(op)}
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass
class Sample:
    """One call of an operator, as a function from all its tensors to a flat list of results."""

    op: object
    index: int
    leaves: list
    structure: pytree.TreeSpec

    @property
    def inputs(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [result for result in pytree.tree_leaves(self.op.op(*args, **kwargs)) if result is not None]

    def call(self):
        return pytree.tree_unflatten(self.leaves, self.structure)

    def arguments(self):
        """The call as JSON: `[args, kwargs]`, where a tensor is its dtype and shape."""
        return json.loads(json.dumps(self.call(), default=_as_text))


def _as_text(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return str(value)


class Bundle(torch.nn.Module):
    """Several samples side by side, since an export costs far more than a node does."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, *tensors):
        tensors = iter(tensors)
        return [result for sample in self.samples for result in sample([next(tensors) for _ in sample.inputs])]


def is_supported(case):
    return getattr(torch, case.dtype) in OPERATORS[case.name].supported_dtypes("cpu")


def needs_recording(case):
    return not case.is_recorded or any(len(bundle) > _bundle_size(case) for bundle in case.info["bundles"])


def _bundle_size(case):
    """A refusal stops a whole program, so where one is expected, no other sample may share that program."""
    return 1 if has_known_failure(case) else SAMPLES_PER_BUNDLE


def choose_samples(case):
    """Return the samples to record, and how many the operator has."""
    op = OPERATORS[case.name]
    seed = zlib.crc32(f"{case.name} {case.dtype}".encode())
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    every = list(op.sample_inputs_func(op, "cpu", getattr(torch, case.dtype), False))
    chosen = range(len(every))
    if case.root != EVERY_SAMPLE:
        chosen = sorted(random.Random(seed).sample(chosen, min(SAMPLES_DRAWN, len(every))))
    calls = {i: ((every[i].input, *every[i].args), every[i].kwargs) for i in chosen}
    samples = [Sample(op, i, *pytree.tree_flatten(call)) for i, call in calls.items()]
    return _largest_of_each_form(samples) if case.root == ONE_OF_EACH_FORM else samples, len(every)


def _largest_of_each_form(samples):
    by_size = sorted(samples, key=lambda sample: sum(x.numel() for x in sample.inputs))
    largest = {repr(_form(sample.call())): sample for sample in by_size}
    return sorted(largest.values(), key=lambda sample: sample.index)


def _form(value):
    """What chooses an overload, or a branch in it. Calls of one form differ only in their shapes and numbers."""
    if isinstance(value, dict):
        return {key: _form(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.dtype
    if type(value) in (int, float, complex):
        return type(value)
    if isinstance(value, list | tuple):
        is_shape = all(type(item) is int for item in value)
        return "sizes" if is_shape else [_form(item) for item in value]
    return value


# OpInfos hide randomness by reseeding around the call, and we need to see it.
@mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
@mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True)
def record(case):
    op = OPERATORS[case.name]
    samples, available = choose_samples(case)
    is_differentiable = case.dtype == "float32" and op.supports_autograd
    left_out, eager = {}, {}
    for sample in samples:
        try:
            eager[sample.index] = _run_eagerly(sample, with_gradients=is_differentiable)
        except Exception as error:
            left_out[sample.index] = f"eager PyTorch fails: {describe(error)}"
    samples, size = [sample for sample in samples if sample.index in eager], _bundle_size(case)
    exports = [_export_what_torch_can(samples[i : i + size], case, left_out) for i in range(0, len(samples), size)]
    for indices, ops in exports:
        if has_known_failure(case) and "aten._assert_scalar.default" in ops:
            save_without_assertions(case.bundle(indices), case.bundle(indices, assertions=False))
    bundles = [indices for indices, _ in exports if indices]
    recorded = [index for bundle in bundles for index in bundle]
    info = {
        "ops": sorted({name for _, ops in exports for name in ops}),
        "base": op.name,
        "available": available,
        "is_differentiable": is_differentiable,
        "bundles": bundles,
        "samples": [eager[index][0] for index in recorded],
        "left_out": {str(index): reason for index, reason in left_out.items()},
        "tolerances": _stated_tolerances(op),
    }
    case.folder.mkdir(parents=True, exist_ok=True)
    case.save(info, {f"{index}.{key}": array for index in recorded for key, array in eager[index][1].items()})


def _export_what_torch_can(samples, case, left_out):
    """Return the indices of the samples that the program holds, and its ops."""

    def attempt(samples):
        indices, inputs = [sample.index for sample in samples], [x for sample in samples for x in sample.inputs]
        return indices, export(Bundle(samples), inputs, {}, case, case.bundle(indices)) if samples else []

    try:
        return attempt(samples)
    except Exception:
        for sample in samples:
            try:
                attempt([sample])
            except Exception as error:
                left_out[sample.index] = f"torch cannot export it: {describe(error)}"
            case.bundle([sample.index]).unlink(missing_ok=True)
    return attempt([sample for sample in samples if sample.index not in left_out])


def _run_eagerly(sample, with_gradients):
    """Return the sample's description, and its arrays by role and position."""
    inputs = [copy(x) for x in sample.inputs]
    versions = [x._version for x in inputs]
    generator_before = torch.get_rng_state()
    outputs = sample(inputs)
    undefined = None
    if sample.op.name in UNINITIALISED:
        undefined = "uninitialised"
    elif not torch.equal(generator_before, torch.get_rng_state()):
        undefined = "random"

    tensors = {f"input.{i}": x for i, x in enumerate(sample.inputs)}
    tensors |= {f"output.{i}": y for i, y in enumerate(outputs)}
    for i, (before, after) in enumerate(zip(sample.inputs, inputs, strict=True)):
        if after._version != versions[i] or to_numpy(before).tobytes() != to_numpy(after).tobytes():
            tensors[f"written.{i}"] = after
    missing_gradients = {}
    if with_gradients and not undefined:
        tensors |= _gradients(sample, outputs, missing_gradients)
    description = {
        "index": sample.index,
        "arguments": sample.arguments(),
        "inputs": len(inputs),
        "outputs": len(outputs),
        "scalars": [i for i, y in enumerate(outputs) if not isinstance(y, torch.Tensor)],
        "undefined": undefined,
        "has_gradients": any(key.startswith("gradient") for key in tensors),
        "missing_gradients": missing_gradients,
    }
    return description, {key: to_numpy(value) for key, value in tensors.items()}


def _gradients(sample, outputs, missing):
    """Seeded cotangents, and the gradient of each float input. `missing` gets the reason where PyTorch gives none."""
    cotangents = {j: torch.randn(y.shape, dtype=y.dtype) for j, y in enumerate(outputs) if _is_inexact(y)}
    found = {}
    for i in [i for i, x in enumerate(sample.inputs) if _is_inexact(x)]:
        inputs = [copy(x) for x in sample.inputs]
        variable = inputs[i].requires_grad_()
        inputs[i] = variable.clone()  # a leaf may not be written in place
        try:
            results = sample(inputs)
            used = [j for j in cotangents if results[j].requires_grad]
            if not used:
                missing[i] = "no result has a derivative in it"
                continue
            (gradient,) = torch.autograd.grad([results[j] for j in used], variable, [cotangents[j] for j in used])
        except Exception as error:
            missing[i] = describe(error)
            continue
        found |= {f"gradient.{i}": gradient} | {f"cotangent.{j}": cotangents[j] for j in used}
    return found


def _is_inexact(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _stated_tolerances(op):
    """The overrides that the OpInfo states for the CPU, each with the PyTorch test that it is meant for."""
    stated = []
    for entry in op.decorators:
        scope = entry if isinstance(entry, DecorateInfo) else DecorateInfo(entry)
        if not scope.active_if or scope.device_type not in (None, "cpu"):
            continue
        for override in scope.decorators:
            if isinstance(override, precisionOverride | toleranceOverride):
                for dtype, value in override.d.items():
                    atol, rtol = value if isinstance(value, tuple) else (value, 0)
                    test = f"{scope.cls_name or ''}.{scope.test_name or ''}"
                    stated.append(
                        {"dtype": str(dtype).removeprefix("torch."), "atol": atol, "rtol": rtol, "test": test}
                    )
    return stated
