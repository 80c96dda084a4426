"""The rule "fsdp": each device holds a part of each large weight, and computes on its own part of the batch."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from exjax.lowering.shardings import DATA_AXIS, Shardings, axes_of
from exjax.runtime.sharding.products import as_layer
from exjax.runtime.sharding.stored import from_weights, stored_dims
from exjax_ir.graph import Node, Value
from exjax_ir.program import InputKind, Program
from exjax_ir.traits import Trait

Observer = Callable[[Node, list[Any]], None]
# In elements. Gathering a smaller one costs more than keeping it whole.
_LARGE_MATRIX, _LARGE_VECTOR = 2**10, 2**16


def split_fully(program: Program, count: int, taken: Collection[tuple[Value, int]]) -> Iterator[tuple[Value, int]]:
    """Weights, each with its first dim that divides and is not `taken`: the first is one range of a file.

    But the dim that tokens pick from, in a table or a stack of experts, comes last. Were that split, every device would
    pick for the whole batch. Buffers and constants are split only as a layer's weight or its integers: masks are not.
    """
    nodes, derived = program.graph.nodes, from_weights(program)
    picked = dict.fromkeys(node.args["weight"] for node in nodes if node.has(Trait.LOOKS_UP, Trait.GROUPED))
    layers = (as_layer(node, derived) for node in nodes)
    # In reverse, since scales that are quantized themselves follow the weight that they scale.
    unpacked = (node.output for node in reversed(nodes) if node.has(Trait.DECOMPRESS))
    found = [*picked, *program.inputs(InputKind.PARAMETER).values(), *unpacked, *(x.weight for x in layers if x)]
    sizes: dict[Value, Any] = {value: _size(value) for value in found if value in derived and value.tensor.is_static}
    # In a model of a few numbers, its largest weights count as large.
    large_matrix = min(_LARGE_MATRIX, max(sizes.values(), default=0) // 4)
    for weight, size in sizes.items():
        order = list(range(weight.tensor.rank))
        if size >= (large_matrix if len(order) > 1 else _LARGE_VECTOR):
            choices = (
                stored_dims(weight, dim, count) for dim in (order[1:] + order[:1] if weight in picked else order)
            )
            yield from next((dims for dims in choices if dims and not any(dim in taken for dim in dims)), ())


def _size(value: Value) -> int:
    shape: Any = value.tensor.shape
    return math.prod(shape)


def with_tables_gathered(shardings: Shardings, program: Program, inputs: Sequence[Any]) -> list[Any]:
    """The `inputs` of the program's graph. A table that two axes split is gathered over "data", as a layer's weight is.

    For its gradient, JAX 0.12's partitioner would otherwise give each device the embeddings of the whole batch.
    """
    given = dict(zip(program.graph.inputs, inputs))
    tables = {_before_casts(node.args["weight"]) for node in program.graph.nodes if node.has(Trait.LOOKS_UP)}
    for name, value in program.inputs(InputKind.PARAMETER).items():
        spec = tuple(shardings.spec(name, value.tensor)) if value in tables else ()
        others = [None if entry == DATA_AXIS else entry for entry in spec]
        if DATA_AXIS in spec and any(others):
            given[value] = shardings.constrained(given[value], PartitionSpec(*others))
    return list(given.values())


def _before_casts(value: Value) -> Value:
    return _before_casts(value.node.args["self"]) if value.node and value.node.has(Trait.CAST) else value


def keeping_batches_split(shardings: Shardings | None, program: Program, inputs: Sequence[Any]) -> Observer | None:
    """`batch_keeper`, for a call of the program on the `inputs` of its graph."""
    given = dict(zip(program.graph.inputs, inputs))
    return batch_keeper(shardings, [given[value] for value in program.user_inputs.values()]) if shardings else None


def batch_keeper(shardings: Shardings, arguments: Sequence[Any]) -> Observer | None:
    """An observer for the evaluator, if the batch among a call's `arguments` shares its axis with some weight.

    XLA would otherwise gather the batch, and split each activation by its width as the weight is.
    """
    shapes = (argument.shape for argument in arguments if hasattr(argument, "shape"))
    batches = [shape[0] for shape in shapes if len(shardings.batch_spec(shape))]
    entries = (entry for spec in shardings.specs.values() for entry in spec)
    if not batches or not any(DATA_AXIS in axes_of(entry) for entry in entries):
        return None

    def observe(node: Node, results: list[Any]) -> None:
        is_layer = node.has(Trait.PRODUCT, Trait.GROUPED, Trait.CONVOLUTION, Trait.LOOKS_UP, Trait.EINSUM)
        if is_layer and isinstance(results[0], jax.core.Tracer):
            results[0] = _by_batch(results[0], batches[0], shardings)

    return observe


def _by_batch(array: Any, batch: int, shardings: Shardings) -> Any:
    """The batch is the dim of its size, which need not be the first; or a part of the first, as in rows of tokens."""
    leading = array.shape[:-1]
    if batch not in leading and not (leading and batch and leading[0] % batch == 0):
        return array
    spec: list[Any] = [PartitionSpec.UNCONSTRAINED] * array.ndim
    spec[leading.index(batch) if batch in leading else 0] = DATA_AXIS
    return shardings.constrained(array, PartitionSpec(*spec))
