"""What recording needs from torch, whether it records an operator or a model."""

import contextlib
import gc
import io
import logging
import warnings

import ml_dtypes
import numpy as np
import torch


def prepare_process():
    """Tune a process that only records: thousands of tiny exports, many of which are expected to fail."""
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    gc.freeze()
    gc.set_threshold(100_000)


def export(module, args, kwargs, case, path):
    """Save `module` as a `.pt2` file in the case's form, and return the ops that the file holds."""
    with contextlib.redirect_stderr(io.StringIO()):  # a failed export prints its partial graph
        program = torch.export.export(module, tuple(copy(x) for x in args), kwargs)
        if case.form == "decomposed":
            program = program.run_decompositions()
    case.folder.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, path)
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    targets = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    return sorted({_op_name(target) for target in targets} - {"_operator.getitem"})


def save_without_assertions(source, destination):
    """Copy a `.pt2` file, less what the export asserts about sizes that depend on data."""
    program = torch.export.load(source)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    torch.export.save(program, destination)


def _op_name(target):
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"{target.__module__}.{target.__name__}"


def copy(tensor):
    return tensor.detach().clone()


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().to_dense().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16).copy()
    if tensor.dtype == torch.complex32:  # NumPy has no such dtype
        tensor = tensor.to(torch.complex64)
    return tensor.numpy(force=True).copy()


def describe(error):
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:160]}"
