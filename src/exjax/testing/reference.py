"""What PyTorch makes of a quantized model."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from exjax.frontends import torch_private
from exjax.frontends.pt2.tracing import export
from exjax.interop.state_dict import to_torch
from exjax.runtime.compiled import compile
from exjax.testing.stages import Quantize
from exjax_ir.arrays import is_torch, to_numpy
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.quantization import DEQUANTIZE, QUANTIZE, Quantization
from exjax_kernels.registry import Kernel, Registry


def quantize_in_torch(module: Any, inputs: Sequence[Any], stage: Quantize, samples: Iterable[Any], shapes: Any) -> Any:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = stage.quantizer
    if quantizer is None:
        from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer

        quantizer = XNNPACKQuantizer()
    if stage.quantization_config is not None:
        quantizer.set_global(stage.quantization_config)
    prepared = prepare_pt2e(export(module, inputs, None, shapes).module(), quantizer)
    for sample in samples:
        prepared(*sample)
    return convert_pt2e(prepared)


def in_torch(program: Program, registry: Registry | None) -> Callable[..., Any]:
    """Runs the graph as it stands, quantize and dequantize unfused, with PyTorch's kernel for each op that has one."""
    import torch

    torch_private.quantized_decomposed  # noqa: B018, since looking it up registers those ops
    kernels = Registry(registry)
    for op in {node.op for node in program.graph.walk() if node.op.count(".") == 2 and node.outputs}:
        namespace, name, overload = op.split(".")
        if target := getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None):
            kernels.register_kernels([Kernel(op, partial(_call, target), host=True)])
    for op in (QUANTIZE, DEQUANTIZE):
        target = getattr(torch.ops.quantized_decomposed, f"{op.removeprefix('exjax.')}_per_tensor")
        kernels.register(op, host=True, condition=_is_per_tensor)(partial(_per_tensor, target))
    return compile(program, registry=kernels)


def _is_per_tensor(node: Node) -> bool:
    return node.args["quantization"].is_fixed and not node.args["quantization"].is_packed


def _per_tensor(target: Any, input: np.ndarray, quantization: Quantization, dtype: Any = None, **_: Any) -> Any:
    """Our two ops round activations, so these are PyTorch's too. Only a dequantize op has a `dtype`."""
    scale, zero_point, (low, high) = quantization.scale, quantization.zero_point, quantization.limits
    args = {"input": input, "scale": scale, "zero_point": zero_point, "quant_min": low, "quant_max": high}
    return _call(target, **args, dtype=quantization.dtype, **{"out_dtype": dtype} if dtype else {})


def _call(target: Any, /, **args: Any) -> Any:
    import torch

    def argument(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [argument(name, item) for item in value]
        if isinstance(value, np.dtype) or (name in ("layout", "memory_format") and value):
            return getattr(torch, str(value))
        return "cpu" if name == "device" else to_torch(value) if isinstance(value, np.ndarray) else value

    result = target(**{name: argument(name, value) for name, value in args.items()})
    return torch_private.tree_map(lambda leaf: to_numpy(leaf) if is_torch(leaf) else leaf, result)


def output_step(output: Any) -> float:
    """The scale of an output that was just dequantized, or else 0."""
    node = output.node if isinstance(output, Value) else None
    if node and node.op == DEQUANTIZE and node.args["quantization"].is_fixed:
        return node.args["quantization"].scale
    return node.args["scale"] if node and node.op == "quantized_decomposed.dequantize_per_tensor.default" else 0.0
