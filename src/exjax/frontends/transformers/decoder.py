"""Exporting the decoder's steps: in which manner, for how many tokens, and for how many positions."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from exjax.frontends.transformers import guards
from exjax.frontends.transformers.checks import LATE, Check, DifferenceError, Lengths, RowsError, depends_on_calls
from exjax.frontends.transformers.chunks import chunk_sizes
from exjax.frontends.transformers.methods import Manner
from exjax.frontends.transformers.positions import Positions, PromptLimit, largest
from exjax.frontends.transformers.reference import FAILURES, Reference
from exjax.frontends.transformers.sparing import zero_cache
from exjax.frontends.transformers.traced import Traced
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import Program, ShapeConstraints
from exjax_ir.shape.sizes import Size, substitute, symbols_of
from exjax_ir.types import TensorType

_SHARES = (1 / 7, 3 / 10, 1 / 2, 3 / 5, 1, 1e-9)  # of `max_length`, where a step is checked; the last as a resting row
_FARTHEST = 2**14  # position at which a step is checked, unless `max_length` is larger
_MOST_ITEMS = 2**25  # of one tensor in that check


@dataclass(frozen=True)
class Decoder:
    methods: dict[str, Program]
    aligned: bool  # whether the rows of a batch must be at one position
    positions: int  # the most that it can hold
    limit: PromptLimit | None


def export_decoder(reference: Reference, positions: Positions) -> Decoder:
    """Most models find a query's position by its id. GPT-Neo counts back from the last key, so that is tried next."""
    export = partial(_export_sizes if reference.state else _export_any_size, reference, positions)

    def attempt(manner: Manner) -> Decoder:
        with suppress(RowsError):
            return export(manner)
        return export(replace(manner, one_row=True))

    try:
        return attempt(Manner())
    except DifferenceError as error:
        difference = str(error)
    except UnsupportedError as error:
        if reference.looks_ahead():  # which would stop it even if it could be exported
            raise UnsupportedError(
                f"{reference.name} has no causal mask when it has a cache: a token attends to later ones, and would "
                f"attend to the room that a generator's cache has for them\nAlso, {error}"
            ) from error
        raise
    with suppress(UnsupportedError):
        if reference.own and not reference.memory.rereads:
            return attempt(Manner(pads_left=True))
    cause = ""
    if depends_on_calls(reference, positions.default):
        cause = ", since its own forward depends on how the tokens are split into calls"
    raise UnsupportedError(
        f"{reference.name} gives other logits on a cache of {positions.default:,} positions than on its own, "
        f"{difference}{cause}, so exjax cannot generate with it at this max_length"
    )


def _export_any_size(reference: Reference, positions: Positions, manner: Manner) -> Decoder:
    step = _Export(reference, positions, manner, None)
    length, limit = positions.default, None
    other_path = step.other_path(2, length)
    step.check.prompts(1, other_path - 1 if other_path else length)
    step.check.positions(length, _SHARES)
    if other_path:
        try:
            step.check.prompts(other_path, length)
        except DifferenceError:
            if positions.source:  # whose prompt is not the decoder's
                raise
            limit = PromptLimit(
                other_path - 1, f"{reference.name} takes a path for a longer one that steps cannot follow"
            )
    else:
        # A generator with more room must not take a prompt on a path that has not been checked.
        step.most = step.other_path(length, step.most) or step.most
    return _decoder({"forward": step}, limit)


def _export_sizes(reference: Reference, positions: Positions, manner: Manner) -> Decoder:
    """A recurrence has code of its own for one token, and unrolls its loops for more, so each size is exported."""
    single = _Export(reference, positions, manner, 1)
    single.check.whole_chunks(single.traced)
    single.check.positions(positions.default, _SHARES)
    steps = {"forward": single}
    for size, chunked in chunk_sizes(reference, manner, (positions.default - 1) // 2).items():
        with suppress(UnsupportedError):  # smaller chunks then read the prompt
            step = _Export(reference, positions, chunked, size, single.least)
            step.check.whole_chunks(single.traced)
            step.check.positions(positions.default, [1])
            steps[f"forward_{size}"] = step
    return _decoder(steps, None)


def _decoder(steps: dict[str, "_Export"], limit: PromptLimit | None) -> Decoder:
    """The generator gives all steps one cache, so they have the lengths in common that each stands for."""
    least = max(step.least for step in steps.values())
    most = steps["forward"].checked_up_to(min(step.most for step in steps.values()))
    methods = {name: step.program(name, least, most) for name, step in steps.items()}
    return Decoder(methods, steps["forward"].check.aligned, most, limit)


class _Export:
    """A step for `size` tokens, or any number. Its guards hold for a cache of `least` to `most` positions."""

    def __init__(
        self, reference: Reference, positions: Positions, manner: Manner, size: int | None, least: int = 1
    ) -> None:
        self._reference, self._positions = reference, positions
        self.traced = _trace(reference, positions, manner, size)
        self._length, self._source = (_length_of(self.traced.guarded, name) for name in ("cache", "source"))
        examples = {self._length: positions.default, self._source: positions.source}
        range_of = partial(guards.range_around, self.traced.guarded, others=examples)
        first, self.most = (
            range_of(self._length, positions.default, positions.most) if reference.own else (1, positions.most)
        )
        self.least, self._sources = max(least, first), range_of(self._source, positions.source, positions.most_source)
        lengths = Lengths(self.least, positions.default, self._sources[0], positions.source)
        self.check = Check(reference, self.traced, size, lengths, manner.is_stepwise)

    def other_path(self, first: int, length: int) -> int | None:
        """The first number of tokens, on a cache of this length, that the export does not stand for."""
        others = {self._length: length, self._source: self._positions.source}
        return guards.other_path(self.traced.guarded, first, length - 1, others)

    def checked_up_to(self, most: int) -> int:
        """Lowers a number of positions beyond `max_length` to those for which the step is shown to be right.

        It is compared with the model as far as memory allows. Further on, only a table of positions can end, or
        a window begin to slide.
        """
        default = self._positions.default
        most = largest(self._fits if self._reference.memory.rereads else self.check.reaches, default, most)
        compared = largest(self._fits, default, min(most, _FARTHEST))
        if compared > default:
            try:
                self.check.positions(compared, [1])
            except (DifferenceError, *FAILURES):
                return default
        unseen = [window for window in self._reference.memory.windows if window > compared - LATE]
        return max(compared, min([most, *unseen]))

    def _fits(self, length: int) -> bool:
        """Whether a check at this length has no large tensor. Some models compute a bias for each pair of positions."""
        program, own = self.check.program, symbols_of(self._length)
        sizes = dict.fromkeys(program.constraints.ranges, 1) | dict.fromkeys(own, length)
        shapes = {type.shape for node in program.graph.nodes for type in node.types if isinstance(type, TensorType)}
        counts = [substitute(math.prod(shape), sizes) for shape in shapes if any(own & symbols_of(x) for x in shape)]
        return max([length * self._reference.position_items, *(x for x in counts if isinstance(x, int))]) <= _MOST_ITEMS

    def program(self, name: str, least: int, most: int) -> Program:
        program = replace(self.check.program, name=name)
        ranges = dict(program.constraints.ranges)
        for size, bounds in ((self._length, (least, most)), (self._source, self._sources)):
            ranges |= dict.fromkeys(symbols_of(size), bounds)
        return replace(program, constraints=ShapeConstraints(ranges))


def _length_of(program: Program, argument: str) -> Size:
    first = program.user_inputs.get(f"{argument}_0")
    return first.tensor.shape[2] if first else 0


def _trace(reference: Reference, positions: Positions, manner: Manner, size: int | None) -> Traced:
    """A chunk of a prompt has one row, which is quicker to export. So has a step whose code fixes its rows."""
    trace = partial(_trace_rows, reference, positions, manner, size)
    try:
        return trace(1 if manner.one_row or (size and size > 1) else 2)
    except UnsupportedError as error:
        if "Constraints violated (rows)" not in str(error):
            raise
    return trace(1)


def _trace_rows(reference: Reference, positions: Positions, manner: Manner, size: int | None, count: int) -> Traced:
    """Two rows stand for any number. A length is dynamic unless the model's code fixes it."""
    rows = {0: torch.export.Dim("rows")} if count > 1 else {}
    tokens = reference.tokens(count, size or min(3, positions.default))
    by_position = {**rows, 2: torch.export.Dim.AUTO}
    args = [tokens, tokens.new_zeros(count), tokens.new_zeros(1), zero_cache(reference.own, count, positions.default)]
    dynamic = [rows if size else {**rows, 1: torch.export.Dim.DYNAMIC}, rows, None, [by_position] * len(reference.own)]
    if reference.state:
        args.append(reference.zero_state(count))
        dynamic.append([rows] * len(reference.state))
    if reference.crossed:
        args += [zero_cache(reference.crossed, count, positions.source), tokens.new_ones(count)]
        dynamic += [[rows if reference.has_one_source_size else by_position] * len(reference.crossed), rows]
    return Traced(reference, partial(reference.step, manner=manner), args, dynamic)
