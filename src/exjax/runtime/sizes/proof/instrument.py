"""Giving a graph what its proof asks for: infinities that hide the padding, and witnesses as further outputs."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from exjax.runtime.sizes.proof.step import Demand, Hiding, Ledger
from exjax_ir.graph import Graph, Value, map_args, map_values
from exjax_ir.graph_builder import GraphBuilder
from exjax_ir.shape.sizes import Size, symbols_of
from exjax_ir.types import ScalarType, TensorType

_INT32, _BOOL = np.dtype(np.int32), np.dtype(np.bool_)


def instrumented(graph: Graph, ledger: Ledger, lengths: Sequence[Size], inner: Collection[str]) -> Graph:
    """`inner` has the padded symbols that are not a batch.

    Values go by name, since the ledger's may be those of a copy of the graph in which sizes are tied.
    """
    builder = _Builder(graph, lengths)
    current = {value.name: value for value in graph.inputs}
    # In front lie the changes that only the node in hand sees.
    seen: ChainMap[str, Value] = ChainMap({}, current)
    for node in graph.nodes:
        builder.source = node.source
        seen.maps[0].clear()
        for hiding in ledger.hidings.get(node.name, ()):
            name = hiding.value.name
            (current if hiding.lasts else seen)[name] = builder.hide(seen[name], hiding)
        copy = builder.append(replace(node, args=map_args(lambda value: seen[value.name], node.args)))
        current.update((value.name, value) for value in copy.outputs)
    witnesses = [builder.witness(current[demand.value.name], demand, inner) for demand in ledger.demands]
    return builder.get_graph([*map_values(lambda value: current[value.name], graph.outputs), *witnesses])


class _Builder(GraphBuilder):
    def __init__(self, graph: Graph, lengths: Sequence[Size]) -> None:
        super().__init__()
        self.adopt(graph.inputs, reserved=(node.name for node in graph.nodes))
        self._lengths = list(lengths)
        self._given = self.add_input("unpadded_lengths", TensorType(_INT32, (len(lengths),))) if lengths else None
        self._filled = functools.cache(self._fill)  # layers share their mask

    def hide(self, value: Value, hiding: Hiding) -> Value:
        """In scores plus a mask, it is the mask that is filled. That is smaller, and attention can still be fused."""
        node, dim = value.node, hiding.dim - value.tensor.rank
        if node and node.op == "aten.add.Tensor" and node.args["alpha"] == 1 and len(node.tensors) == 2:
            scores, mask = node.tensors
            has_dim = mask.tensor.rank >= -dim and mask.tensor.shape[dim] == value.tensor.shape[dim]
            if has_dim and mask.tensor.is_floating:
                filled = self._filled(mask, dim, hiding.real, hiding.fill)
                return self.add(node.op, value.type, self=scores, other=filled)
        return self._filled(value, dim, hiding.real, hiding.fill)

    def _fill(self, value: Value, dim: int, real: Size, fill: float) -> Value:
        """`dim` counts from the last, as broadcasting does."""
        size, ones = value.tensor.shape[dim], (1,) * (-dim - 1)
        count = self.add("aten.sym_size.int", ScalarType("int", size), self=value, dim=dim + value.tensor.rank)
        positions = self.add("aten.arange.default", TensorType(_INT32, (size,)), end=count, dtype=_INT32)
        positions = self.add("aten.view.default", TensorType(_INT32, (size, *ones)), self=positions, size=(-1, *ones))
        index = self._lengths.index(real)
        length = self.add("aten.select.int", TensorType(_INT32, ()), self=self._given, dim=0, index=index)
        is_padding = self.add("aten.ge.Tensor", positions.tensor.with_dtype(_BOOL), self=positions, other=length)
        return self.add("aten.masked_fill.Scalar", value.type, self=value, mask=is_padding, value=fill)

    def witness(self, value: Value, demand: Demand, inner: Collection[str]) -> Value:
        """An index is its own witness. That for NaN keeps the dims that are cut back, and those of a batch."""
        if demand.last is not None:
            return value
        shape = value.tensor.shape
        nans = self.add("aten.isnan.default", TensorType(_BOOL, shape), self=value)
        dims = tuple(d for d, size in enumerate(shape) if demand.extents[d] is None and symbols_of(size) <= set(inner))
        reduced = TensorType(_BOOL, tuple(1 if dim in dims else size for dim, size in enumerate(shape)))
        return self.add("aten.any.dims", reduced, self=nans, dim=dims, keepdim=True) if dims else nans
