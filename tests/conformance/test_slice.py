import inspect
import re
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path

import pytest
import torch

from exjax import UnsupportedError
from exjax_ir.op_def import find_schema
from exjax_ir.schema import functional_schema
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context
from exjax_kernels.registry import default_registry
from tests.conformance.check import check
from tests.conformance.modes import case_for
from tests.conformance.slice import functions_in, functions_of, read_slice

# Tests reach these without spelling their names.
REACHED_INDIRECTLY = [
    r"exjax\..*",  # no file holds them: importers and passes emit them, and their tests run the result
    r"aten\._assert_tensor_metadata\.default",  # tests/test_compare.py; a pass drops it everywhere else
    r"higher_order\.map_impl",  # tests/runtime/test_control_flow.py
    r"quantized_decomposed\.embedding_.*",  # tests/quantization/test_reference_ops.py
    r"transformers\.grouped_mm_fallback\.default",  # the zoo's mixtures of experts
]


def recording(mode, name):
    case = case_for(name, mode)
    if not case.is_recorded:
        from tests.conformance.record import record

        record(case)
    return case


@pytest.mark.parametrize(("mode", "name"), read_slice())
def test_operator_matches_pytorch(mode, name):
    check(recording(mode, name), mode)


def test_every_registered_op_is_exercised():
    """By the slice or, where an OpInfo cannot express it (control flow, sizes), by a test that names it."""
    in_slice = {fn for job in read_slice() for fn in functions_in(recording(*job))}
    other_tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    words = set(re.findall(r"(?<=[.\"])\w+", other_tests))
    named = {fn for op in default_registry.names() if op.split(".")[1] in words for fn in functions_of(op)}
    ops = [op for op in sorted(default_registry.names()) if not re.fullmatch("|".join(REACHED_INDIRECTLY), op)]
    untested = [op for op in ops if not functions_of(op) & (in_slice | named)]
    assert not untested, "add samples to extra_other.py, then run `python -m tests.conformance record` and `slice`"


def test_every_core_overload_has_a_kernel():
    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    packets = [getattr(torch.ops.aten, stem, None) for stem in {*dir(torch.ops.aten), *(stem for stem, _, _ in names)}]
    overloads = [getattr(p, name) for p in packets if hasattr(p, "overloads") for name in p.overloads()]
    core = [find_schema(str(op)) for op in overloads if torch.Tag.core in op.tags]
    assert len(core) == 193
    assert {(functional_schema(schema) or schema).op for schema in core} - default_registry.names() == set()


def test_every_kernel_can_be_called_with_the_arguments_of_its_schema():
    """One case serves all the overloads that share a function, so the others could still name an argument wrongly."""
    uncallable = []
    for op in filter(find_schema, sorted(default_registry.names())):
        for kernel in default_registry.kernels(op):
            signature = inspect.signature(kernel.fn)
            probe = replace(kernel, fn=wraps(kernel.fn)(partial(signature.bind)))
            try:
                call_kernel(probe, {p.name: p.default for p in find_schema(op).parameters.values()}, Context())
            except (TypeError, UnsupportedError) as error:
                uncallable.append(f"{kernel}: {error}")
    assert not uncallable
