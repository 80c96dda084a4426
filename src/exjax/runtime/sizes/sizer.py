"""Choosing the sizes at which a call runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from exjax._support.progress import progress
from exjax.runtime.calling.inputs import InputChecker
from exjax.runtime.sizes import padding
from exjax.runtime.sizes.batches import Batches, Execute
from exjax.runtime.sizes.buckets import Buckets
from exjax.runtime.sizes.plan import Plan
from exjax.runtime.sizes.proof.outcome import Proof
from exjax.runtime.sizes.ties import tied
from exjax_ir.errors import ExecutionError, InputError, warn
from exjax_ir.program import OutputKind, Program
from exjax_ir.types import FixedType, TensorType

Sizes = Mapping[str, int]

SHAPES_BEFORE_WARNING = 8
# The batches that `warm_up` compiles for each bucket. Others are served in such parts.
_WARM_BATCHES = (1, 8)
# How many buckets of a dim are tried for one that the export's guards allow.
_TRIES = 4
# How far below each bucket `warm_up` looks for a size that would be refused.
_GAPS = range(1, 33)


class _UnfitData(Exception):
    """The proof does not cover this run: it has a NaN that may come from the padding, or an index that goes there."""


class Sizer:
    """Its outputs are NumPy arrays where they were cut or joined."""

    def __init__(
        self,
        program: Program,
        pad: Mapping[str, Any],
        buckets: Buckets | None,
        unknown_ops: Collection[str] | None,
        proof: Proof,
    ) -> None:
        program = tied(program)
        plan, check = Plan(program, pad, buckets, unknown_ops, proof.symbols), InputChecker(program)
        self._plan, self._check, self._outputs = plan, check, program.graph.outputs
        self._batches = Batches(plan.batch, plan.axes, check.allows) if plan.batch else None
        self.has_buckets = bool(plan.ladders or plan.batch)
        self._proof = proof
        self._unserved = [name for name in plan.symbols if name not in plan.ladders and name != plan.batch]
        self._met: set[Hashable] | None = None if program.mutated(OutputKind.BUFFER_MUTATION) else set()
        self._prepared: set[Hashable] = set()

    def __call__(self, execute: Execute, inputs: Sequence[Any]) -> list[Any]:
        def unpadded(part: Sequence[Any]) -> list[Any]:
            return execute([*part, *self._proof.extra_inputs()])

        if (sizes := self._sizes(inputs)) is None:
            self._count(tuple([getattr(value, "shape", value) for value in inputs]))
            return unpadded(inputs)
        larger = self._bucket(sizes)
        if frozenset((larger or sizes).items()) not in self._prepared:
            names = self._unserved if larger else [*self._unserved, *self._plan.ladders]
            self._count(tuple([sizes.get(name) for name in names]))
        if larger is None or larger == sizes:
            return self._in_batches(unpadded, inputs, sizes)
        self._require_proven(sizes, larger)
        # The padding alone may fail a run, as a position past the end of a table does.
        with contextlib.suppress(_UnfitData, ExecutionError):
            return self._padded(execute, inputs, sizes, larger)
        return self._in_batches(unpadded, inputs, sizes)

    def warm_up(self, prepare: Callable[[Sequence[Any]], None], inputs: Sequence[Any] | None) -> None:
        """For the bucket of these inputs, or without them for all buckets."""
        if self._proof.refusal:
            raise self._refusal(self._proof.refusal, self._plan.ladders)
        if inputs is None:
            every = self._every_bucket()
            for larger in every if self._proof.conditions else ():
                self._require_proven_below(larger)
        elif (sizes := self._sizes(inputs)) is not None:
            every = [self._bucket(sizes) or sizes]
            self._require_proven(sizes, every[0])
        else:
            return prepare([*inputs, *self._proof.extra_inputs()])
        for sizes in progress(every, "Compiling"):
            prepare([*self._stand_ins(sizes, inputs), *self._proof.extra_inputs()])
            self._prepared.add(frozenset(sizes.items()))
            if self._batches:
                self._batches.note(sizes)
        if self._batches and inputs is None:
            self._batches.may_compile = False

    def has_code_for(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs, which have been served, ran at their own sizes."""
        if (sizes := self._sizes(inputs)) is None:
            return True
        return self._bucket(sizes) in (None, sizes) and (not self._batches or self._batches.knows(sizes))

    def _sizes(self, inputs: Sequence[Any]) -> Sizes | None:
        """`None` if sizes that were taken to be equal are not."""
        try:
            return self._check.sizes(inputs)
        except InputError:
            return None

    def _bucket(self, sizes: Sizes) -> Sizes | None:
        ladders = self._plan.ladders
        if not ladders or not all(map(sizes.get, ladders)):
            return None
        options = (itertools.islice(ladder.from_size(sizes[name]), _TRIES) for name, ladder in ladders.items())
        buckets = ({**sizes, **dict(zip(ladders, larger))} for larger in itertools.product(*options))
        return next(filter(self._check.allows, buckets), None)

    def _every_bucket(self) -> list[Sizes]:
        plan = self._plan
        if self._unserved:
            raise InputError(
                f"warm_up() cannot tell which sizes {plan.place_of(self._unserved[0])} will have; give it inputs of "
                "those sizes, or compile with pad="
            )
        options: dict[str, Sequence[int]] = {name: ladder.to_warm_up() for name, ladder in plan.ladders.items()}
        if ladder := plan.batch_ladder:
            few = sorted({next(ladder.from_size(min(size, ladder.upper or size))) for size in _WARM_BATCHES})
            options = {plan.batch: ladder.chosen or (few if options else ladder.to_warm_up()[:7]), **options}
        buckets = (dict(zip(options, sizes)) for sizes in itertools.product(*options.values()))
        return list(filter(self._check.allows, buckets))

    def _require_proven(self, sizes: Sizes, larger: Sizes) -> None:
        grown = [name for name in self._plan.ladders if larger[name] != sizes[name]]
        if grown and (reason := self._proof.objection(sizes, larger)):
            raise self._refusal(reason, grown)

    def _require_proven_below(self, larger: Sizes) -> None:
        """So that a server learns at its start that some requests would be refused."""
        for name, gap in itertools.product(self._plan.ladders, _GAPS):
            sizes = {**larger, name: larger[name] - gap}
            if sizes[name] >= 2 and self._proof.objection(sizes, larger) and self._check.allows(sizes):
                self._require_proven(sizes, larger)

    def _refusal(self, reason: str, names: Collection[str]) -> InputError:
        return InputError(
            "pad= is refused, since nothing rules out that it changes this model's answer: with "
            f"{' and '.join(map(self._plan.place_of, names))} padded, {reason}. Padding is right only where a model "
            "masks it; check the values in pad=, or leave it out"
        )

    def _in_batches(self, execute: Execute, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        return self._batches(execute, inputs, sizes) if self._batches else execute(inputs)

    def _padded(self, execute: Execute, inputs: Sequence[Any], sizes: Sizes, larger: Sizes) -> list[Any]:
        filled, shapes = list(inputs), self._check.shapes(larger)
        for position, value in self._plan.fills.items():
            filled[position] = padding.padded(inputs[position], shapes[position], value)
        own = {name: sizes[name] for name in self._plan.ladders}

        def checked(part: Sequence[Any]) -> list[Any]:
            real = {**self._check.sizes(part), **own}
            outputs = execute([*part, *self._proof.extra_inputs(real)])
            if not self._proof.passes(outputs, real):
                raise _UnfitData
            return outputs

        results = self._in_batches(checked, filled, larger)
        return [padding.cut(result, output, sizes) for result, output in zip(results, self._outputs)]

    def _stand_ins(self, sizes: Sizes, given: Sequence[Any] | None) -> list[Any]:
        def stand_in(position: int, shape: Any) -> Any:
            type = self._plan.types[position]
            if isinstance(type, TensorType):
                return np.broadcast_to(np.zeros((), type.dtype), shape)
            if given is None and not isinstance(type, FixedType):
                raise InputError(f"warm_up() cannot tell the value of `{self._plan.names[position]}`; give it inputs")
            return given[position] if given else shape

        return list(itertools.starmap(stand_in, enumerate(self._check.shapes(sizes))))

    def _count(self, shapes: Hashable) -> None:
        if (met := self._met) is None:
            return
        met.add(shapes)
        if len(met) > SHAPES_BEFORE_WARNING:
            self._met = None
            warn(
                f"this program has been compiled for {len(met)} shapes, and each new one stalls a call. If the model "
                'masks padding, compile it with pad=, as in pad={"input_ids": 0, "attention_mask": 0}, and call '
                "warm_up()"
            )
