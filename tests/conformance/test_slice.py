import inspect
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path

import pytest

from exjax import ExjaxError, UnsupportedError
from exjax_ir.op_def import find_schema
from exjax_ir.schema import functional_schema
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context
from exjax_kernels.registry import default_registry
from tests.conformance.check import check, check_bundle
from tests.conformance.compare import MismatchError
from tests.conformance.modes import case_for
from tests.conformance.results import status_of
from tests.conformance.slice import functions_of, read_slice, registered_kernels
from tests.conformance.store import Case

# Kernels that the slice does not run, by the start of their `repr`.
TESTED_ELSEWHERE = [
    r"exjax\..*",  # no file holds them: importers and passes emit them, and their tests run the result
    r"aten\._assert_tensor_metadata\.default",  # tests/test_compare.py; a pass drops it everywhere else
    r"aten\.(_?convolution|_batch_norm_with_update)\.default fallback$",  # test_beyond_op_info.py
    r"aten\.narrow\.Tensor|aten\.one_hot\.default fallback any size",  # test_beyond_op_info.py
    r"quantized_decomposed\.add\.scalar|aten\.sym_is_contiguous",  # test_beyond_op_info.py
    r"aten\.group_norm\.default \(\w+@0231",  # tests/kernels/test_pooling.py
    r"aten\.tensor_split\.tensor_indices_or_sections",  # below, without the export's assertions
    r"aten\.max_pool2d\.default \(u?int8|quantized_decomposed\.add\.default",  # tests/quantization/test_fusion.py
    r"aten\.scaled_dot_product_attention\.default fallback cudnn",  # tests/passes/test_passes.py, which only lowers it
    r"aten\.convolution\.default .* (shifted|matmul)$|aten\.\w+_pool2d\.default \(\w+@0231\)$",  # test_passes.py
    r"\S+ native$",  # tests/passes/test_fusion.py, where they follow the layers that they are for
    r"\S+ (fallback )?training$",  # tests/jax_native/test_native_layers.py
    r"higher_order\.(map_impl|cond|while_loop) ",  # tests/runtime/test_control_flow.py
    r"quantized_decomposed\.embedding_.*",  # tests/quantization/test_reference_ops.py
    r"aten\.\w+_(backward\w*|jvp)\.|aten\.mkldnn_rnn_layer",  # tests/kernels/test_backward.py, which checks that
    r"aten\._foreach_",  # tests/kernels/test_foreach.py, which runs every overload
    r"aten\._fused_moving_avg|aten\._fake_quantize_per_tensor",  # tests/kernels/test_fused_layers.py
    r"aten\._scaled_mm_v2",  # tests/devices/test_cuda_exports.py
    r"llama\.",  # tests/pte/test_llama.py
    r"torchao\.\w*float8|aten\._weight_int[48]pack_mm",  # tests/quantization/test_torchao.py
    r"transformers\.grouped_mm_fallback\.default",  # the zoo's mixtures of experts
]


def recording(mode, name):
    case = case_for(name, mode)
    if not case.is_recorded:
        from tests.conformance.record import record

        record(case)
    return case


@cache
def checked(mode, name):
    """The kernels that the case ran."""
    return check(recording(mode, name), mode)


@pytest.mark.replay
@pytest.mark.parametrize(("mode", "name"), read_slice())
def test_operator_matches_pytorch(mode, name):
    checked(mode, name)


@pytest.mark.parametrize("name", ["masked_select", "tensor_split"])
def test_values_are_compared_where_the_exports_assertions_refuse(name, monkeypatch):
    pytest.importorskip("torch")
    case, outcomes = recording("float32", name), set()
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


def untested_kernels(kernels_run):
    """Another test that names an op vouches for it only if all its overloads and variants share one function."""
    other_tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    words = set(re.findall(r"(?<=[.\"])\w+", other_tests))
    functions_by_op = defaultdict(set)
    for kernel in registered_kernels().values():
        functions_by_op[tuple(kernel.name.split(".")[:2])].add(kernel.fn)
    tested = functions_of(kernels_run)
    tested.update(*(fns for (_, op), fns in functions_by_op.items() if op in words and len(fns) == 1))
    tested |= functions_of(name for name in registered_kernels() if re.match("|".join(TESTED_ELSEWHERE), name))
    return [name for name, kernel in registered_kernels().items() if kernel.fn not in tested]


def test_every_registered_kernel_is_exercised():
    """By the slice or, where an OpInfo cannot express it (control flow, sizes), by another test."""
    pytest.importorskip("torch", reason="only part of the slice is replayed")
    untested = untested_kernels({kernel for job in read_slice() for kernel in checked(*job)})
    assert not untested, "add samples to extra_other.py, then run `python -m tests.conformance all` and `slice`"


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
    for op in filter(find_schema, sorted(default_registry.names())):
        for kernel in default_registry.kernels(op):
            signature = inspect.signature(kernel.fn)
            probe = replace(kernel, fn=wraps(kernel.fn)(partial(signature.bind)))
            try:
                call_kernel(probe, {p.name: p.default for p in find_schema(op).parameters.values()}, Context())
            except (TypeError, UnsupportedError) as error:
                uncallable.append(f"{kernel}: {error}")
    assert not uncallable
