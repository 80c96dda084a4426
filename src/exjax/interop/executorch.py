"""An ExecuTorch backend whose blobs are `.exjax` programs. Importing this module imports torch and executorch."""

from __future__ import annotations

import copy
import io
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from exjax.backends import make_target
from exjax.frontends import torch_private
from exjax.frontends.pt2.live import from_torch
from exjax.frontends.pt2.merged import merged_examples
from exjax.saving.file import write_exjax
from exjax_ir.errors import UnsupportedError
from exjax_ir.op_def import find_schema, op_def
from exjax_ir.shape.parse import parse_size
from exjax_ir.shape.sizes import Expr
from exjax_ir.traits import Trait
from exjax_kernels.registry import Registry

try:
    import sympy
    import torch
    from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
    from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
except ImportError as error:
    raise ImportError("exjax.executorch needs torch and executorch; exjax.load reads a .pte without them") from error

# A dim order says only how ExecuTorch would store the result.
_WITHOUT_DIM_ORDER = {
    "dim_order_ops._clone_dim_order.default": torch.ops.aten.clone.default,
    "dim_order_ops._empty_dim_order.default": torch.ops.aten.empty.memory_format,
    "dim_order_ops._to_dim_order_copy.default": torch_private.to_copy,
}


class JaxBackend(BackendDetails):
    """ExecuTorch finds a backend by the name of its class, which is the delegate's id in the file."""

    @staticmethod
    def preprocess(edge_program: Any, compile_specs: list[Any]) -> PreprocessResult:
        exported = copy.copy(edge_program)
        # Its guards name the inputs of the whole model, not those of this part.
        torch_private.replace_graph(exported, copy.deepcopy(edge_program.graph_module))
        for node in _walk(exported.graph_module):
            node.target = _aten(node.target)
            if node.target in _WITHOUT_DIM_ORDER.values():
                node.kwargs = {name: value for name, value in node.kwargs.items() if name != "dim_order"}
            for source in node.all_input_nodes:
                _inline_scalar(source)
        program = from_torch(exported)
        blob = io.BytesIO()
        write_exjax(replace(program, constraints=replace(program.constraints, guards=_guards(exported))), blob)
        return PreprocessResult(blob.getvalue())


class JaxPartitioner(Partitioner):
    """Delegates every op that has a kernel, ours or one in `registry`. `exjax.load` runs the resulting `.pte`."""

    def __init__(self, registry: Registry | None = None) -> None:
        super().__init__()
        self._ops = make_target(registry, "cpu").registry.names()

    def ops_to_not_decompose(self, ep: Any) -> tuple[list[Any], Callable[[Any], bool] | None]:
        """A kernel for the whole op is faster than those of its parts."""
        _check_examples(ep)
        table = torch.export.default_decompositions()
        ours = {node.target for node in _walk(ep.graph_module) if self._has_functional_kernel(node.target)}
        kept = [op for op in ours if op in table]
        # An op that is neither core nor decomposable gets past ExecuTorch's verifier only with a filter, which is
        # slower, and only if it has one result.
        foreign = [op for op in ours if op not in table and op.namespace == "aten" and torch.Tag.core not in op.tags]
        foreign = [op for op in foreign if len(torch_private.op_schema(op).returns) == 1]
        return kept + foreign, (lambda node: True) if foreign else None

    def _has_functional_kernel(self, target: Any) -> bool:
        schema = find_schema(str(target)) if isinstance(target, torch_private.OpOverload) else None
        return schema is not None and schema.op in self._ops and not (schema.is_view or schema.written)

    def partition(self, exported_program: Any) -> PartitionResult:
        tags: dict[str, DelegationSpec] = {}
        self._tag_ops(exported_program.graph_module, "jax", tags)
        _tag_weights(exported_program)
        return PartitionResult(exported_program, tags)

    def _tag_ops(self, module: Any, prefix: str, tags: dict[str, DelegationSpec]) -> None:
        """Each op goes to the earliest stage that it can, which gives the fewest delegates. Odd stages stay outside."""
        stages: dict[Any, int] = {}
        for node in module.graph.nodes:
            stage = max((stages[source] for source in node.all_input_nodes), default=0)
            if node.op == "call_function" and node.target is not operator.getitem:
                stage += stage % 2 == self._supports(node)
            stages[node] = stage
            if node.op != "call_function":
                continue
            if stage % 2:
                for index, body in enumerate(_bodies(node).values()):
                    self._tag_ops(body, f"{prefix}_{node.name}_{index}", tags)
                continue
            tag = f"{prefix}_{stage // 2}"
            tags[tag] = DelegationSpec(JaxBackend.__name__, [])
            for member in (node, *(source for source in node.all_input_nodes if source.op == "get_attr")):
                member.meta["delegation_tag"] = tag

    def _supports(self, node: Any) -> bool:
        inner = (inner for body in _bodies(node).values() for inner in _walk(body))
        return all(item.target is operator.getitem or _op_name(item.target) in self._ops for item in (node, *inner))


def _check_examples(exported: Any) -> None:
    """A `.pte` will not show that one tensor was two examples, and only the export before `to_edge` still has them."""
    examples = iter(torch_private.tree_leaves(exported.example_inputs or ()))
    weights = exported.state_dict | exported.constants
    unread = {}
    for spec, node in zip(exported.graph_signature.input_specs, exported.graph.find_nodes(op="placeholder")):
        tensor, name = (weights.get(spec.target), spec.target) if spec.target else (next(examples, None), node.name)
        if not isinstance(tensor, torch.Tensor):
            continue
        if all(op_def(str(user.target)).has(Trait.SIZE) for user in node.users):
            unread[id(tensor)] = name
        elif id(tensor) in unread and not spec.target:
            raise UnsupportedError(merged_examples(unread[id(tensor)], name))


def _guards(exported: Any) -> tuple[Expr, ...]:
    """What tracing assumed of the sizes of this part's inputs."""
    examples = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
    sizes = [size for example in examples for size in getattr(example, "shape", [example])]
    dynamic = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    if not dynamic:
        return ()
    symbols, environment = {symbol for size in dynamic for symbol in size.expr.free_symbols}, dynamic[0].shape_env
    facts = dict.fromkeys(environment.replace(guard.expr) for guard in environment.guards)
    parsed = (parse_size(sympy.srepr(fact)) for fact in facts if fact.free_symbols and fact.free_symbols <= symbols)
    return tuple(guard for guard in parsed if isinstance(guard, Expr))


def _tag_weights(exported: Any) -> None:
    """A weight moves into the delegate that alone uses it. State stays outside, where all methods can share it."""
    signature = exported.graph_signature
    state = {spec.target for spec in signature.output_specs}
    weights = {spec.arg.name for spec in signature.input_specs if spec.target and spec.target not in state}
    for node in exported.graph.find_nodes(op="placeholder"):
        tags = {user.meta.get("delegation_tag") for user in node.users}
        if node.name in weights and len(tags) == 1 and None not in tags:
            node.meta["delegation_tag"] = tags.pop()


def _walk(module: Any) -> Iterator[Any]:
    """Every call, those in branches and loop bodies included."""
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op == "call_function")


def _bodies(node: Any) -> dict[Any, Any]:
    """The graphs that a control flow op runs, by the node that names each."""
    return {n: body for n in node.all_input_nodes if isinstance(body := _attribute(n), torch.fx.GraphModule)}


def _attribute(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module) if node.op == "get_attr" else None


def _inline_scalar(node: Any) -> None:
    """ExecuTorch turns the numbers in a branch into tensor attributes, which torch cannot serialize."""
    if isinstance(tensor := _attribute(node), torch.Tensor):
        node.op, node.target = "call_function", torch.ops.aten.full.default
        node.args, node.kwargs = (list(tensor.shape), tensor.item()), {"dtype": tensor.dtype}
        node.meta.setdefault("val", tensor)


def _aten(target: Any) -> Any:
    op = torch_private.aten_of_edge_op(target) if isinstance(target, torch_private.EdgeOpOverload) else target
    return _WITHOUT_DIM_ORDER.get(str(op), op)


def _op_name(target: Any) -> str:
    if isinstance(target := _aten(target), torch_private.OpOverload):
        return str(target)
    if isinstance(target, torch_private.HigherOrderOperator):
        return f"higher_order.{target.__name__}"
    return f"operator.{target.__name__.removeprefix('_').removeprefix('sym_')}"
