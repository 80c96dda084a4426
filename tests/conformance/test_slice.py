import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps

import jax
import pytest

from exjax import ExjaxError, UnsupportedError
from exjax_ir.op_def import find_schema
from exjax_ir.schema import functional_schema
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context
from exjax_kernels.registry import default_registry
from tests.conformance.check import check, check_bundle
from tests.conformance.compare import MismatchError
from tests.conformance.kernels_run import registered_kernels
from tests.conformance.modes import DRAWN_SAMPLES
from tests.conformance.results import status_of
from tests.conformance.slice import read_slice, recording, recording_in_slice
from tests.conformance.store import Case

FAILURES = ExjaxError, MismatchError, KeyError


def is_an_older_torchs_fault(mode, name):
    """A machine for `make gpu-check` may have one. It lacks a few operators, and exports a few wrongly."""
    import torch

    if torch.__version__ >= "2.13":
        return False
    with jax.default_device(jax.devices("cpu")[0]), suppress(*FAILURES):
        check(recording_in_slice(mode, name), mode)
        return False
    return True


@pytest.mark.replay
@pytest.mark.parametrize(("mode", "name"), read_slice())
def test_operator_matches_pytorch(mode, name):
    try:
        check(recording_in_slice(mode, name), mode)
    except FAILURES:
        if jax.default_backend() != "cpu" and is_an_older_torchs_fault(mode, name):
            pytest.skip("with this older torch, it fails on the CPU too")
        raise


@pytest.mark.parametrize("name", ["masked_select", "tensor_split"])
def test_values_are_compared_where_the_exports_assertions_refuse(name, monkeypatch):
    pytest.importorskip("torch")
    case, outcomes = recording("float32", name, DRAWN_SAMPLES), set()
    arrays = case.arrays()
    for bundle in case.info["bundles"]:
        try:
            check_bundle(case, "float32", bundle)
            outcomes.add("passed")
        except ExjaxError as error:
            outcomes.add(status_of(error))
    assert outcomes == {"passed", "refused"}
    monkeypatch.setattr(Case, "arrays", lambda _: {key: x + 1 if "output" in key else x for key, x in arrays.items()})
    for bundle in case.info["bundles"]:
        if any(x.size for key, x in arrays.items() if key.startswith(f"{bundle[0]}.output")):
            with pytest.raises(MismatchError):
                check_bundle(case, "float32", bundle)


def test_every_core_overload_has_a_kernel():
    import torch

    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    packets = [getattr(torch.ops.aten, stem, None) for stem in {*dir(torch.ops.aten), *(stem for stem, _, _ in names)}]
    overloads = [getattr(p, name) for p in packets if hasattr(p, "overloads") for name in p.overloads()]
    core = [find_schema(str(op)) for op in overloads if torch.Tag.core in op.tags]
    assert len(core) == 193
    assert {(functional_schema(schema) or schema).op for schema in core} - default_registry.names() == set()


def test_every_kernel_can_be_called_with_the_arguments_of_its_schema():
    """One case serves all the overloads that share a function, so the others could still name an argument wrongly."""
    uncallable = []
    for kernel in registered_kernels().values():
        if schema := find_schema(kernel.name):
            signature = inspect.signature(kernel.fn)
            probe = replace(kernel, fn=wraps(kernel.fn)(partial(signature.bind)))
            try:
                call_kernel(probe, {p.name: p.default for p in schema.parameters.values()}, Context())
            except (TypeError, UnsupportedError) as error:
                uncallable.append(f"{kernel}: {error}")
    assert not uncallable
