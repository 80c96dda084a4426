"""The staged tester."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

import exjax
from exjax.backends import make_target
from exjax.frontends import torch_private
from exjax.frontends.pt2.examples import apart
from exjax.passes.canonicalize.quantized import unify_quantization
from exjax.passes.pipeline import CANONICAL, run_passes
from exjax.runtime.execution.options import find_device
from exjax.testing import names, reference
from exjax.testing.inputs import draw_inputs
from exjax.testing.stages import Export, Partition, Quantize, RunPasses, ToEdgeTransformAndLower
from exjax_ir.arrays import is_torch, to_numpy
from exjax_ir.errors import InputError
from exjax_ir.program import OutputKind, Program
from exjax_ir.verifier import verify_edge
from exjax_kernels.registry import Registry

# Checks and users' passes look for PyTorch's quantization ops by name, so those stay until the partition.
_TO_EDGE = tuple(step for step in CANONICAL if step is not unify_quantization)
_NEXT = {
    "": ("quantize", "export"),
    "quantize": ("export",),
    "export": ("to_edge_transform_and_lower", "to_edge", "run_passes"),
    "to_edge": ("partition", "run_passes"),
    "run_passes": ("to_edge_transform_and_lower", "partition", "to_executorch", "run_passes"),
    "to_edge_transform_and_lower": ("to_executorch", "run_passes"),
    "partition": ("to_executorch", "run_passes"),
    "to_executorch": ("serialize",),
    "serialize": (),
}


class Tester:
    """Takes a module through export, lowering and saving. Stages and checks return the tester, so they chain."""

    __test__ = False  # or pytest would collect it

    def __init__(
        self,
        module: Any,
        example_inputs: Sequence[Any],
        dynamic_shapes: Any = None,
        *,
        training: bool = False,
        registry: Registry | None = None,
    ) -> None:
        if not hasattr(module, "train") or not isinstance(example_inputs, tuple | list):
            raise InputError("Tester takes a torch.nn.Module and a tuple of example inputs")
        self._module, self._inputs, self._shapes = module.train(training), tuple(example_inputs), dynamic_shapes
        self._registry, self._target = registry, make_target(registry, find_device(None).platform)
        self._quantize: Callable[[Program], Program] | None = None
        self._programs: dict[str, Program] = {}
        self._stage = ""

    def quantize(self, quantize_stage: Quantize | None = None) -> Self:
        self._may_run("quantize")
        stage = quantize_stage or Quantize()
        samples = [self._inputs] if stage.calibration_samples is None else list(stage.calibration_samples)
        if stage.quantizer is None and stage.quantization_config is None:
            self._quantize = lambda program: exjax.quantize(program, copy.deepcopy(samples), scheme=stage.scheme)
        else:
            self._module = reference.quantize_in_torch(self._module, self._inputs, stage, samples, self._shapes)
        return self._finish("quantize", self._export(self._shapes))

    def export(self, export_stage: Export | None = None) -> Self:
        self._may_run("export")
        if export_stage is None and self._stage == "quantize":
            return self._finish("export", self._program)
        return self._finish("export", self._export(export_stage.dynamic_shapes if export_stage else self._shapes))

    def to_edge(self) -> Self:
        self._may_run("to_edge")
        return self._finish("to_edge", run_passes(self._program, self._target, _TO_EDGE))

    def run_passes(self, run_passes_stage: RunPasses | None = None) -> Self:
        self._may_run("run_passes")
        program = self._program
        for apply in run_passes_stage.pass_functions if run_passes_stage else ():
            verify_edge(program := apply(program))
        return self._finish("run_passes", program)

    def partition(self, partition_stage: Partition | None = None) -> Self:
        return self._lower("partition")

    def to_edge_transform_and_lower(self, to_edge_and_transform_stage: ToEdgeTransformAndLower | None = None) -> Self:
        return self._lower("to_edge_transform_and_lower")

    def to_executorch(self) -> Self:
        """Have XLA compile the program for the example inputs."""
        self._may_run("to_executorch")
        exjax.compile(self._program, registry=self._registry).warm_up(*self._inputs)
        return self._finish("to_executorch", self._program)

    def serialize(self) -> Self:
        """Save the program as an `.exjax` file, and go on with what is loaded from it."""
        self._may_run("serialize")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            exjax.save(self._program, path := Path(folder, "model.exjax"))
            return self._finish("serialize", exjax.load(path))

    def get_artifact(self, stage: str | None = None) -> Program:
        """The program after the last stage, or after the one whose method has this name."""
        name = str(getattr(stage, "name", stage or self._stage)).lower()  # ExecuTorch names stages by an enum
        if name not in self._programs:
            done = ", ".join(self._programs) or "none"
            raise InputError(f"{name or 'export'}() has not run yet; the stages so far are: {done}")
        return self._programs[name]

    def dump_artifact(self, path: str | PathLike[str] | None = None, stage: str | None = None) -> Self:
        """Print the graph, or append it to a file."""
        program = self.get_artifact(stage)
        if path is None:
            print(program)
        else:
            with open(path, "a", encoding="utf-8") as file:
                print(program, file=file)
        return self

    def check(self, ops: Iterable[Any]) -> Self:
        for op in [ops] if isinstance(ops, str) else ops:
            if not self._count(op):
                raise self._failure(f"expected {op}, but found none")
        return self

    def check_not(self, ops: Iterable[Any]) -> Self:
        return self.check_count(dict.fromkeys([ops] if isinstance(ops, str) else ops, 0))

    def check_count(self, counts: Mapping[Any, int]) -> Self:
        for op, expected in counts.items():
            if (found := self._count(op)) != expected:
                raise self._failure(f"expected {expected} of {op}, but found {found}")
        return self

    check_node_count = check_count

    def run_method_and_compare_outputs(
        self,
        stage: str | None = None,
        inputs: Sequence[Any] | None = None,
        num_runs: int = 1,
        atol: float = 1e-3,
        rtol: float = 1e-3,
        qtol: float = 1,
    ) -> Self:
        """Compare results and mutated inputs with PyTorch's. A dequantized result may be `qtol` more steps away."""
        import torch

        run = exjax.compile(self.get_artifact(stage), registry=self._registry)
        exported = self._programs.get("export") or self._programs["quantize"]
        if num_runs < 1:
            raise InputError(f"num_runs must be at least 1, not {num_runs}")
        if self._quantize:
            expect = reference.in_torch(exported, self._registry)
        else:
            expect = copy.deepcopy(self._module) if exported.mutated(OutputKind.BUFFER_MUTATION) else self._module
        first = self._inputs if inputs is None else tuple(inputs)
        for number in range(num_runs):
            args = draw_inputs(exported, apart(first), number) if number else first
            ours, theirs = (torch_private.tree_map_only(torch.Tensor, _cloned, args) for _ in range(2))
            with torch.no_grad():
                results, expected = _leaves(run(*ours)), _leaves(expect(*theirs))
            if len(results) != len(expected):
                raise self._failure(f"it gave {len(results)} outputs, and PyTorch {len(expected)}")
            for index, (result, wanted, output) in enumerate(zip(results, expected, exported.user_outputs)):
                self._compare(f"output {index}", result, wanted, atol + qtol * reference.output_step(output), rtol)
            for index, (result, wanted) in enumerate(zip(_leaves(ours), _leaves(theirs))):
                self._compare(f"input {index}, after the call,", result, wanted, atol, rtol)
        return self

    @property
    def _program(self) -> Program:
        return self.get_artifact()

    def _may_run(self, stage: str) -> None:
        if stage not in _NEXT[self._stage]:
            place = f"after {self._stage}()" if self._stage else "first"
            allowed = " or ".join(f"{name}()" for name in _NEXT[self._stage]) or "run_method_and_compare_outputs()"
            raise InputError(f"{stage}() cannot come {place}; call {allowed}")

    def _finish(self, stage: str, program: Program) -> Self:
        verify_edge(program)
        self._programs[stage], self._stage = program, stage
        return self

    def _export(self, dynamic_shapes: Any) -> Program:
        program = exjax.from_torch(self._module, self._inputs, dynamic_shapes=dynamic_shapes)
        return self._quantize(program) if self._quantize else program

    def _lower(self, stage: str) -> Self:
        self._may_run(stage)
        with jax.enable_x64(True):
            return self._finish(stage, run_passes(self._program, self._target))

    def _count(self, op: Any) -> int:
        rewritten = self._quantize is not None or self._stage not in ("quantize", "export")
        return names.count(self._program.graph, op, rewritten)

    def _compare(self, what: str, actual: Any, expected: Any, atol: float, rtol: float) -> None:
        import torch

        actual, expected = (reference.to_torch(to_numpy(x)) if _is_array(x) else x for x in (actual, expected))
        if isinstance(expected, str) and actual == expected:
            return
        if is_torch(expected) and not (expected.is_floating_point() or expected.is_complex()):
            atol = rtol = 0
        try:
            torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)
        except (AssertionError, TypeError) as error:
            raise self._failure(f"{what} differs from PyTorch's. {error}") from None

    def _failure(self, problem: str) -> AssertionError:
        return AssertionError(f"after {self._stage}(): {problem}\n\n{self._program}")


def _cloned(tensor: Any) -> Any:
    return tensor.detach().clone()


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) or is_torch(value)


def _leaves(tree: Any) -> list[Any]:
    """In the export's order. torch does not know our stand-in for a model's own container, which is a dict."""
    leaves = torch_private.tree_leaves(tree)
    return [item for leaf in leaves for item in (_leaves(dict(leaf)) if isinstance(leaf, dict) else [leaf])]
