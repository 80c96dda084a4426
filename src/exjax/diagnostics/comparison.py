"""`exjax.compare`: run a model in PyTorch and in exjax, node by node, and find where they first differ."""

from __future__ import annotations

import copy
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from exjax.diagnostics.gradients import gradient_pairs
from exjax.frontends import torch_private
from exjax.frontends.pt2.examples import apart
from exjax.frontends.pt2.live import from_torch
from exjax.frontends.pt2.tracing import as_module, export
from exjax.lowering.evaluator import Evaluator
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import InputChecker
from exjax.runtime.calling.structure import Binder, flatten
from exjax.runtime.compiled import compile
from exjax_ir.arrays import is_torch, to_numpy
from exjax_ir.errors import InputError, UnsupportedError, printable
from exjax_ir.graph import Graph, Node
from exjax_ir.op_def import find_schema
from exjax_ir.program import InputKind
from exjax_ir.schema import functional_schema
from exjax_ir.traits import Trait
from exjax_kernels.context import Effects
from exjax_kernels.dtypes import is_inexact
from exjax_kernels.registry import Registry

# By the width of the floats; errors add up along a model, so these are wider than for a single op.
_TOLERANCES = {1: 0.25, 2: 5e-2}
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference in the node's results, over the largest of PyTorch's."""

    name: str
    op: str
    source: str
    error: float
    tolerance: float

    def __str__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        return printable(f"{self.name} ({self.op}){place}: error {self.error:.1e}, tolerance {self.tolerance:.0e}")


@dataclass(frozen=True, repr=False)
class Report:
    """`nodes` has each node in its order, run without the passes, then the outputs of `compile`, and any gradients."""

    nodes: tuple[Difference, ...]

    @property
    def first(self) -> Difference | None:
        """The first node that differs by more than its tolerance."""
        return next((node for node in self.nodes if node.error > node.tolerance), None)

    @property
    def ok(self) -> bool:
        return self.first is None

    def __repr__(self) -> str:
        if self.first:
            return f"PyTorch and exjax first differ in {self.first}"
        largest = max((node.error for node in self.nodes), default=0)
        has_gradients = any(node.op == "exjax.to_jax" for node in self.nodes)
        checked = "nodes, outputs and gradients" if has_gradients else "nodes and outputs"
        return f"PyTorch and exjax agree in all {len(self.nodes)} {checked}; the largest error is {largest:.1e}"

    def plot(self) -> Any:
        """A matplotlib figure of the error by layer."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise UnsupportedError("the plot needs matplotlib; install exjax[plot]") from error
        figure = Figure(figsize=(8, 3), layout="constrained")
        axes = figure.add_subplot(xlabel="node", ylabel="error, over the largest value", yscale="log")
        errors = np.clip([node.error for node in self.nodes], 1e-9, 10)
        axes.plot(errors, ".-", linewidth=0.5)
        if self.first:
            index = self.nodes.index(self.first)
            axes.plot(index, errors[index], "ro")
            axes.set_title(f"first difference: {printable(self.first.name)}", parse_math=False)
        return figure

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        try:
            self.plot().savefig(image := io.BytesIO(), format="png")
        except UnsupportedError:
            return {}
        return {"image/png": image.getvalue()}


def compare(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    registry: Registry | None = None,
    gradients: bool = False,
) -> Report:
    """Neither the model's buffers nor `args` are changed. Random ops take PyTorch's draws, so the rest compares.

    With `gradients`, those of `to_jax` are compared too, for each trainable parameter and each floating input.
    """
    args, kwargs = (args,) if is_torch(args) else tuple(args), dict(kwargs or {})
    exported = model if is_torch(model, "export.ExportedProgram") else export(model, args, kwargs)
    program = from_torch(exported)
    run = compile(program, registry=registry)
    target = run._loaded.options.target
    leaves = Binder(program)(args, kwargs)
    expected, outputs = _run_in_torch(exported, leaves)
    found: dict[str, Difference] = {}

    def observe(node: Node, results: list[Any]) -> None:
        op, theirs = expected.get(node.source.origin, ("", []))
        if op != node.op or len(theirs) != len(results) or node not in outermost:
            return
        if node.has(Trait.UNINITIALIZED) or randomness.draws(Graph((), (node,), ())):
            results[:] = theirs
        elif results:
            found[node.source.origin] = _difference(
                node.source.origin, op, str(node.source), results, theirs, tolerance
            )

    outermost = set(program.graph.nodes)
    with jax.enable_x64(True), jax.disable_jit():
        inputs, weights = iter(InputChecker(program)(leaves)), program.weights
        values = [
            next(inputs) if spec.kind is InputKind.USER_INPUT else np.asarray(weights[spec.name], value.tensor.dtype)
            for spec, value in zip(program.graph_signature.input_specs, program.graph.inputs)
        ]
        Evaluator(target, target.context(Effects(jax.numpy.asarray(randomness.initial_key()))), observe).run(
            program.graph, *values
        )
    nodes = list(found.values())
    if not randomness.draws(program.graph):
        copies, keyword_copies = jax.tree.map(
            lambda leaf: leaf.detach().clone() if is_torch(leaf) else leaf, (args, kwargs)
        )
        results = flatten(program.call.result, run(*copies, **keyword_copies))
        pairs = enumerate(zip(results, outputs, strict=True))
        nodes += [
            _difference(f"output {i}", "exjax.compile", "", [ours], [theirs], tolerance) for i, (ours, theirs) in pairs
        ]
    if gradients:
        # Only the module itself has the backwards of its custom functions.
        module = model.module() if model is exported else as_module(model)
        trainable = program if model is exported else from_torch(module, args, kwargs)
        nodes += _gradient_differences(gradient_pairs(module, trainable, *apart((args, kwargs)), registry), tolerance)
    return Report(tuple(nodes))


def _gradient_differences(pairs: Mapping[str, tuple[Any, Any]], tolerance: float | None) -> list[Difference]:
    """A gradient that is zero but for rounding, as that of a bias before a batch norm, is measured by the others."""
    largest = max((float(np.abs(b[np.isfinite(b)]).max(initial=0)) for _, b in pairs.values()), default=0)
    return [
        _difference(f"gradient of {name}", "exjax.to_jax", "", [ours], [theirs], tolerance, largest / 100)
        for name, (ours, theirs) in pairs.items()
    ]


def _run_in_torch(exported: Any, leaves: Sequence[Any]) -> tuple[dict[str, tuple[str, list[Any]]], list[Any]]:
    """The functional op and the results of each node by its name, and the user's outputs."""
    import torch

    recorded: dict[str, tuple[str, list[Any]]] = {}

    def frozen(results: Any) -> list[Any]:
        return [to_numpy(leaf).copy() if is_torch(leaf) else leaf for leaf in torch_private.tree_leaves(results)]

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            if node.op == "get_attr" and any("wrap_with" in str(user.target) for user in node.users):
                return Recorder(result).run  # the importer inlines these regions
            # Under `vmap` and `jvp`, a tensor has no values of its own.
            if node.op == "call_function" and not torch_private.is_under_transform():
                op = f"higher_order.{node.target}" if "." not in str(node.target) else str(node.target)
                schema = find_schema(op)
                functional = functional_schema(schema) if schema and schema.written else None
                # What leaves a region is given the name that it had inside.
                recorded.setdefault(node.name, (functional.op if functional else op, frozen(result)))
            return result

    weights, given = exported.state_dict | exported.constants, iter(leaves)
    inputs = [weights[spec.target] if spec.target else next(given) for spec in exported.graph_signature.input_specs]
    try:
        with torch.no_grad():
            results = Recorder(exported.graph_module).run(*(x.clone() if is_torch(x) else copy.copy(x) for x in inputs))
    except Exception as error:
        raise InputError(f"PyTorch itself fails on these arguments: {error}") from error
    kinds = (spec.kind.name for spec in exported.graph_signature.output_specs)
    return recorded, frozen([result for result, kind in zip(results, kinds) if kind == "USER_OUTPUT"])


def _difference(
    name: str, op: str, source: str, ours: list[Any], theirs: list[Any], tolerance: float | None, least: float = 0
) -> Difference:
    pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(ours, theirs) if not isinstance(b, str | None)]
    if tolerance is None:
        widths = [b.dtype.itemsize for _, b in pairs if is_inexact(b.dtype)]
        tolerance = _TOLERANCES.get(min(widths), _TOLERANCE) if widths else 0.0
    return Difference(name, op, source, max((_error(*pair, least) for pair in pairs), default=0.0), tolerance)


def _error(ours: np.ndarray, theirs: np.ndarray, least: float) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    wide = np.complex128 if np.iscomplexobj(theirs) else np.float64
    ours, theirs = ours.astype(wide), theirs.astype(wide)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True) or not np.isfinite(ours[finite]).all():
        return np.inf
    return float(
        np.abs(ours[finite] - theirs[finite]).max(initial=0) / (np.abs(theirs[finite]).max(initial=least) or 1)
    )
