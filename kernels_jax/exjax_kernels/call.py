"""Handing a kernel its arguments."""

import inspect
from collections.abc import Mapping
from typing import Any

from exjax_ir.errors import UnsupportedError
from exjax_ir.op_def import find_schema
from exjax_kernels.context import Context
from exjax_kernels.registry import Kernel, default_registry

# These say where and how PyTorch stores a result, never what it is.
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
# Whether PyTorch may use cuDNN, in both its spellings.
_CUDNN_SWITCHES = {"cudnn_enable", "cudnn_enabled"}
# ATen calls the first tensor `self` or `input`, and `from` is a Python keyword.
_OTHER_SPELLING = {"self": "input", "input": "self", "from": "from_"}


def call_kernel(kernel: Kernel, args: Mapping[str, Any], ctx: Context) -> Any:
    """A kernel may leave out the arguments that it cannot honour: any value but the default is then refused."""
    parameters = kernel.parameters
    takes_any = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values())
    schema = find_schema(kernel.name)
    given: dict[str, Any] = {name: ctx for name in ("ctx", "context") if name in parameters}
    for name, value in args.items():
        other = _OTHER_SPELLING.get(name, "")
        if name not in parameters and other in parameters and other not in args:
            given[other] = value
        elif name in parameters or takes_any:
            given[name] = value
        elif name not in _PLACEMENT | _CUDNN_SWITCHES and not (schema and schema.is_default(name, value)):
            raise UnsupportedError(f"its kernel does not take the argument {name}={value!r}")
    return kernel.fn(**given)


def call_op(op: str, args: Mapping[str, Any], ctx: Context) -> Any:
    """For a kernel that is defined by another op: that op's fallback, with the defaults of its schema."""
    schema = find_schema(op)
    return call_kernel(default_registry.candidates(op)[0], schema.bind((), args) if schema else args, ctx)
