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

from tests.conformance.exporting import copy, describe, export, to_numpy
from tests.conformance.extra_core import CORE_OVERLOADS
from tests.conformance.extra_other import OTHER_OVERLOADS
from tests.conformance.own_samples import aliases_of

SAMPLES_PER_CASE = 5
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

    def arguments(self):
        """The call as JSON: `[args, kwargs]`, where a tensor is its dtype and shape."""
        call = pytree.tree_unflatten(self.leaves, self.structure)
        return json.loads(json.dumps(call, default=_as_text))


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


def choose_samples(name, dtype):
    op = OPERATORS[name]
    seed = zlib.crc32(f"{name} {dtype}".encode())
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    every = list(op.sample_inputs_func(op, "cpu", getattr(torch, dtype), False))
    chosen = sorted(random.Random(seed).sample(range(len(every)), min(SAMPLES_PER_CASE, len(every))))
    return [Sample(op, i, *pytree.tree_flatten(((every[i].input, *every[i].args), every[i].kwargs))) for i in chosen]


# OpInfos hide randomness by reseeding around the call, and we need to see it.
@mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
def record(case):
    samples = choose_samples(case.name, case.dtype)
    left_out, eager = {}, {}
    for sample in samples:
        try:
            eager[sample.index] = _run_eagerly(sample, with_gradients=case.dtype == "float32")
        except Exception as error:
            left_out[sample.index] = f"eager PyTorch fails: {describe(error)}"
    samples, ops = _export_what_torch_can([s for s in samples if s.index in eager], case, left_out)
    info = {
        "ops": ops,
        "samples": [eager[sample.index][0] for sample in samples],
        "left_out": left_out,
        "tolerances": _stated_tolerances(OPERATORS[case.name]),
    }
    case.folder.mkdir(parents=True, exist_ok=True)
    case.save(info, {f"{s.index}.{key}": array for s in samples for key, array in eager[s.index][1].items()})


def _export_what_torch_can(samples, case, left_out):
    def attempt(samples):
        return export(Bundle(samples), [x for sample in samples for x in sample.inputs], {}, case)

    try:
        return samples, attempt(samples) if samples else []
    except Exception:
        for sample in samples:
            try:
                attempt([sample])
            except Exception as error:
                left_out[sample.index] = f"torch cannot export it: {describe(error)}"
    samples = [sample for sample in samples if sample.index not in left_out]
    case.program.unlink(missing_ok=True)
    return samples, attempt(samples) if samples else []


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
    if with_gradients and sample.op.supports_autograd and not undefined:
        tensors |= _gradients(sample, outputs)
    description = {
        "index": sample.index,
        "arguments": sample.arguments(),
        "inputs": len(inputs),
        "outputs": len(outputs),
        "scalars": [i for i, y in enumerate(outputs) if not isinstance(y, torch.Tensor)],
        "undefined": undefined,
        "has_gradients": any(key.startswith("gradient") for key in tensors),
    }
    return description, {key: to_numpy(value) for key, value in tensors.items()}


def _gradients(sample, outputs):
    """Seeded cotangents, and the gradient for each input in which PyTorch can differentiate."""
    cotangents = {j: torch.randn(y.shape, dtype=y.dtype) for j, y in enumerate(outputs) if _is_inexact(y)}
    found = {}
    for i in [i for i, x in enumerate(sample.inputs) if _is_inexact(x)]:
        inputs = [copy(x) for x in sample.inputs]
        variable = inputs[i].requires_grad_()
        try:
            results = sample(inputs)
            used = [j for j in cotangents if results[j].requires_grad]
            (gradient,) = torch.autograd.grad([results[j] for j in used], variable, [cotangents[j] for j in used])
        except Exception:  # running statistics, class weights and the like have no derivative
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
