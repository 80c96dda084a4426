"""Caches that take little memory, for exports and checks. A whole one of a large model could take gigabytes."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from exjax_ir.program import Program


def zero_cache(like: Sequence[Tensor], rows: int, length: int) -> list[Tensor]:
    """In pages that take memory only once they are written to."""

    def zeros(tensor: Tensor) -> Tensor:
        shape = rows, tensor.shape[1], length, tensor.shape[3]
        pages = mmap.mmap(-1, math.prod(shape) * tensor.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=tensor.dtype).view(shape).to(tensor.device)

    return [*map(zeros, like)]


def needed_apart(program: Program) -> set[int]:
    """The arrays of the cache that a step still needs once it has written the next layer's, or writes at other places.

    Those are keys that layers share, and compressed ones. The others may be one array in a check.
    """
    graph, start = program.graph, program.user_inputs["start"]
    order, users = {node: index for index, node in enumerate(graph.nodes)}, graph.users()
    writes = [node for node in graph.nodes if node.op == "exjax.update_cache"]
    overwritten = dict(zip(writes, (order[node] for node in writes[2:])))
    plain = {
        node.args["cache"]
        for node in writes
        if node.args["start"] is start
        and all(order[user] < overwritten.get(node, len(order)) for user in users[node.output] if user)
    }
    arrays = [value for name, value in program.user_inputs.items() if name.startswith("cache")]
    return {index for index, value in enumerate(arrays) if value not in plain}
