"""Writing .pte files, and running them on ExecuTorch's own runtime. Needs torch and executorch, but not exjax."""

import copy
import warnings

import executorch.kernels.quantized  # noqa: F401 (registers the quantized out-variants)
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def write(path, exported, xnnpack=False, constants=None, **backend):
    """`exported` is one exported program, or a dict of them by method; `backend` goes to ExecutorchBackendConfig."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = to_edge_transform_and_lower(
            exported,
            partitioner=[XnnpackPartitioner()] if xnnpack else [],
            constant_methods=constants,
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        ).to_executorch(ExecutorchBackendConfig(**backend))
    path.write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(path.parent))
    return path


def lower(path, module, args, kwargs=None, dynamic_shapes=None, **options):
    module, args = copy.deepcopy((module, args))
    return write(path, torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes), **options)


def quantized(module, args, **config):
    """The module after PT2E quantization, calibrated on `args`."""
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    prepared = prepare_pt2e(torch.export.export(module, args).module(), quantizer)
    prepared(*args)
    return convert_pt2e(prepared)


def run_on_executorch(path, *args):
    method = Runtime.get().load_program(path).load_method("forward")
    return [result.clone() for result in method.execute(pytree.tree_leaves(args))]
