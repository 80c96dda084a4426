"""A method's instructions, with its jumps turned back into branches and loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from exjax.frontends.pte.calls import import_call, operator_of
from exjax.frontends.pte.delegates import import_delegate
from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.tables import Table
from exjax.passes.rewrite import extract
from exjax_ir.errors import FormatError, UnsupportedError
from exjax_ir.graph import Argument, Source
from exjax_ir.limits import MAX_GRAPH_NESTING

_DELEGATE, _MOVE, _JUMP_IF_FALSE, _FREE = "delegate", "move", "jump", "free"
_COPY, _SELECT, _STORE_ROW = "aten.copy_.default", "aten.select_copy.int_out", "executorch_prim.et_copy_index.tensor"
# Around the jump back, a loop counts, tests its count, and resets it.
_COUNTING = ["operator.add", "operator.eq", None, "operator.sub"]


class Instruction(NamedTuple):
    """`args` are slots. `target` is the delegate that is called, or the instruction that is jumped to."""

    op: str
    args: tuple[int, ...]
    target: int = 0
    source: Source = Source()


def read_instructions(plan: Table) -> list[Instruction]:
    ops = [f"{op.text(0).replace('::', '.')}.{op.text(1) or 'default'}" for op in plan.tables(6)]
    (chain,) = plan.tables(5)
    unions, traces = [table.union() for table in chain.tables(2)], chain.tables(3)
    sources = map(_source, traces) if len(traces) == len(unions) else itertools.repeat(Source())
    return [_instruction(ops, *union)._replace(source=source) for union, source in zip(unions, sources)]


def _instruction(ops: list[str], kind: int, table: Table) -> Instruction:
    match kind:
        case 1:
            return Instruction(ops[table.number(0)], table.items(1, "i"))
        case 2:
            return Instruction(_DELEGATE, table.items(1, "i"), table.number(0))
        case 3:
            return Instruction(_MOVE, (table.number(0), table.number(1)))
        case 4:
            return Instruction(_JUMP_IF_FALSE, (table.number(0),), table.number(1))
        case 5:
            return Instruction(_FREE, ())
    raise FormatError(f"it has an instruction of the unknown kind {kind}; upgrade exjax")


def _source(trace: Table) -> Source:
    """The innermost frame that is not in torch itself."""
    for frame in reversed(trace.tables(0)):
        if "/torch/" not in frame.text(0).replace("\\", "/"):
            return Source(frame.text(0), frame.number(1, "i"), frame.text(3))
    return Source()


class Interpreter:
    """Adds what the instructions do to `memory`'s graph."""

    def __init__(self, memory: Memory, code: list[Instruction], delegates: list[Table]) -> None:
        self.memory, self.builder, self.code, self.delegates = memory, memory.builder, code, delegates
        # A loop starts by taking its length and copying in what it carries, and ends by jumping back to after that.
        copies = [0, *itertools.accumulate((step.op == _COPY for step in code), lambda run, more: (run + 1) * more)]
        back = {at: step.target for at, step in enumerate(code) if step.op == _JUMP_IF_FALSE and step.target <= at}
        self._loops = {first - copies[first] - 1: position for position, first in back.items()}

    def run(self, start: int, end: int, depth: int = 0) -> None:
        if depth > MAX_GRAPH_NESTING:
            raise FormatError(f"its branches and loops nest more than {MAX_GRAPH_NESTING} deep")
        memory, position = self.memory, start
        while position < end:
            op, args, target, self.builder.source = self.code[position]
            if position in self._loops:
                position = self._loop(position, end, depth + 1)
                continue
            if op == _JUMP_IF_FALSE:
                position = self._branch(position, end, depth + 1)
                continue
            if op == _DELEGATE:
                delegate = self.delegates[target]
                import_delegate(memory, delegate.text(0), memory.container.blob(delegate.table(1)), args)
            elif op == _MOVE:
                memory.write(args[1], memory.read(args[0]))
            elif op != _FREE:
                import_call(memory, op, args)
            position += 1

    def _run_of(self, op: str, positions: Iterable[int]) -> list[Instruction]:
        return list(itertools.takewhile(lambda step: step.op == op, (self.code[at] for at in positions)))

    def _branch(self, start: int, limit: int, depth: int) -> int:
        """Each side ends by moving its results to the same slots; the first then jumps over the second."""
        memory, (_, (predicate,), middle, _) = self.memory, self.code[start]
        skip = self.code[middle - 1]
        is_skip = skip.op == _JUMP_IF_FALSE and memory.slot(skip.args[0]) is False
        if not is_skip or not start + 1 < middle <= skip.target <= limit:
            raise _tangled(start)
        outs = [move.args[1] for move in self._run_of(_MOVE, range(middle - 2, start, -1))]
        # Moves just before those belong to a branch inside this one.
        others = {move.args[1] for move in self._run_of(_MOVE, range(skip.target - 1, middle - 1, -1))}
        outs = [index for index in reversed(outs) if index in others]
        sides = []
        for first, end in ((start + 1, middle - 1), (middle, skip.target)):
            with memory.nested() as nodes:
                self.run(first, end, depth)
                sides.append((nodes, [memory.read(index) for index in outs]))
        # Both sides take all the outer values that either uses.
        operands = tuple(dict.fromkeys(value for side in sides for value in extract(*side)[1]))
        branches = {name: extract(*side, operands)[0] for name, side in zip(("true_fn", "false_fn"), sides)}
        memory.add("higher_order.cond", {"pred": memory.read(predicate), **branches, "operands": operands}, outs)
        return skip.target

    def _loop(self, start: int, limit: int, depth: int) -> int:
        """`scan`, or `map`, which carries nothing: select rows, compute, copy what is carried, store rows, count."""
        memory, back = self.memory, self._loops[start]
        first = self.code[back].target
        counting = [operator_of(step.op) for step in self.code[back - 2 : back + 2]]
        if not first < back - 2 or back + 2 > limit or counting != _COUNTING:
            raise _tangled(back)
        counter = self.code[back - 2].args[0]
        inits = self.code[start + 1 : first]
        rows = [step for step in self._run_of(_SELECT, range(first, back)) if step.args[2] == counter]
        stores = self._run_of(_STORE_ROW, range(back - 3, first, -1))[::-1]
        end = back - 2 - len(stores) - len(inits)
        copies = self.code[end : end + len(inits)]
        if (
            not rows
            or end < first + len(rows)
            or [(c.op, c.args[0]) for c in copies] != [(_COPY, c.args[0]) for c in inits]
        ):
            raise _tangled(back)
        init = tuple(memory.value(step.args[1]) for step in inits)
        xs = tuple(memory.value(step.args[0]) for step in rows)
        with memory.nested() as nodes:
            slots = [*(step.args[0] for step in inits), *(step.args[-1] for step in rows)]
            inputs = [self.builder.formal("item", memory.type(index)) for index in slots]
            memory.write_all(slots, inputs)
            self.run(first + len(rows), end, depth)
            results = [memory.value(step.args[1]) for step in (*copies, *stores)]
        body, operands = extract(nodes, results, inputs)
        outs = [step.args[0] for step in (*inits, *stores)]
        # The stacked results are marked as dynamic only because the runtime fills them row by row.
        stacked = [y.tensor.with_shape((xs[0].tensor.shape[0], *y.tensor.shape)) for y in results[len(inits) :]]
        args: dict[str, Argument] = {"combine_fn": body, "init": init, "xs": xs, "additional_inputs": operands}
        node = self.builder.add_node("higher_order.scan", args, [*(value.type for value in init), *stacked])
        memory.write_all(outs, node.outputs)
        return back + 2


def _tangled(position: int) -> UnsupportedError:
    return UnsupportedError(f"the jump at instruction {position} is not part of a cond, a map or a scan")
