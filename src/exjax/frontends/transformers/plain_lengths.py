"""Freeing a plain forward of the guards that only set a special case apart.

torch traces as if no size were 1, so shifted labels would need 3 tokens, and a model that works in chunks two chunks.
A model may add its own, as in `if padding > 0: x = x[:length]`. Such a guard fails only where an expression has one
value. It is dropped if the graph gives the model's results there all the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from exjax.frontends.transformers.plain_calls import forward_module, is_close
from exjax.frontends.transformers.plain_inputs import LENGTHS, SIZES, Arguments, examples
from exjax_ir.errors import ExjaxError
from exjax_ir.program import Program, ShapeConstraints
from exjax_ir.shape.sizes import FUNCTIONS, Expr, call, may_hold, substitute, symbols_of

_UNEQUAL = "!=", "<", "<=", ">", ">="
_FAR = 2**20  # a length past every threshold


class Comparison:
    """Of an export's graph with the model, at sizes that its guards may refuse."""

    def __init__(self, model: Any, arguments: Arguments, exported: Any) -> None:
        self.model, self.arguments, self._exported = model, arguments, exported
        self._known: dict[tuple[Any, ...], bool] = {}

    def is_right(self, sizes: Mapping[str, int]) -> bool:
        if (key := tuple(sizes.items())) not in self._known:
            self._known[key] = self._compare(list(examples(self.model, self.arguments, sizes).values()))
        return self._known[key]

    def _compare(self, inputs: list[Tensor]) -> bool:
        held, specs = self._exported.state_dict | self._exported.constants, self._exported.graph_signature.input_specs
        try:
            with torch.no_grad():
                expected = forward_module(self.model, self.arguments)(*inputs)
                result = self._exported.graph_module(*(held[spec.target] for spec in specs if spec.target), *inputs)
        except (ExjaxError, MemoryError):
            raise
        except Exception:  # the model or the graph does not take these sizes
            return False
        return is_close(self.model, result, expected)


def without_special_cases(program: Program, inputs: Sequence[Tensor], comparison: Comparison) -> ShapeConstraints:
    """`inputs` are the export's examples."""
    example, dims = {}, {}  # for each symbol
    for value, tensor, argument in zip(program.user_inputs.values(), inputs, comparison.arguments.values()):
        for size, actual, dim in zip(value.tensor.shape, tensor.shape, argument.dims):
            if isinstance(size, Expr) and size.name:
                example[size.name], dims[size.name] = actual, str(dim)
    lengths = {name for name, dim in dims.items() if dim in LENGTHS}
    guards, ranges = program.constraints.guards, dict(program.constraints.ranges)

    def is_needless(guard: Expr) -> bool:
        if guard.op not in _UNEQUAL or len(symbols_of(guard) & lengths) != 1:
            return False
        [name] = symbols_of(guard) & lengths
        tried: list[dict[str, int]] = []
        for batch in (1, SIZES["batch"]):  # a guard that fails in both is tried in the first, which is quicker
            sizes = example | {key: batch for key, dim in dims.items() if dim == "batch"}
            if (failing := _special_case(guard, name, sizes, ranges[name][1])) is None:
                return False
            tried = tried or [{"batch": batch, dims[name]: length} for length in failing]
        return bool(tried) and all(map(comparison.is_right, tried))

    dropped = list(filter(is_needless, guards))
    for name in lengths:  # torch has narrowed each range to where the guards hold
        least, most = ranges[name]
        if least and least > 2 and not all(may_hold(guard, example | {name: least - 1}) for guard in dropped):
            ranges[name] = 2, most
    return ShapeConstraints(ranges, tuple(guard for guard in guards if guard not in dropped))


def _special_case(guard: Expr, name: str, sizes: Mapping[str, int], most: int | None) -> list[int] | None:
    """The ends of the first two stretches of lengths at which the guard fails. `None` if that is more than one case.

    One would not do: what a model computes in whole chunks may be the same for one chunk, and not for two.
    """
    compared = FUNCTIONS[guard.op]
    difference = substitute(call("-", *guard.args), {key: size for key, size in sizes.items() if key != name})
    lengths = range(2, min(2 * sizes[name], most or _FAR) + 1)
    try:
        values = {length: substitute(difference, {name: length}) for length in (*lengths, _FAR)}
    except ArithmeticError:
        return None
    failing = {length: value for length, value in values.items() if not compared(value, 0)}
    if not failing:
        return []
    if len(set(failing.values())) > 1 or (_FAR in failing and min(failing) > sizes[name]):
        return None
    firsts, lasts = ([at for at in lengths if at in failing and at + step not in failing] for step in (-1, 1))
    return sorted({*firsts[:2], *lasts[:2]})
