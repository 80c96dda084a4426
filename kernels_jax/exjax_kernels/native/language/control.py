"""The kernel language's loops and conditions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from exjax_kernels.native.language.emitter import module
from exjax_kernels.native.language.values import Bool, Index, Int, Value, as_value


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Int]:
    """`for i in loop(0, n):` runs in the kernel, like `range` with a positive step. Don't break out of it."""
    with _counting(start, stop, step, []) as (index, _, _):
        yield index


def fold(start: Index, stop: Index, body: Callable[[Int, Any], Any], initial: Any, step: Index = 1) -> Any:
    """A loop that carries values, like `lax.fori_loop`: a value, or lists and tuples of them."""
    leaves, tree = _flatten(initial)
    with _counting(start, stop, step, [as_value(leaf) for leaf in leaves]) as (index, carried, results):
        carried[:] = tree.flatten_up_to(body(index, tree.unflatten(carried)))
    return tree.unflatten(results)


def repeat(body: Callable[[], Bool]) -> None:
    """Runs the body, and again for as long as it returns true."""
    code = module()
    inside, after = code.fresh(), code.fresh()
    code.do(f"br label {inside}")
    code.start(inside)
    code.do(f"br {body()}, label {inside}, label {after}")
    code.start(after)


@contextlib.contextmanager
def when(condition: Bool | bool) -> Iterator[None]:
    """`with when(condition):` runs in the kernel, like `if`. Values made inside it cannot be used after it."""
    code = module()
    inside, after = code.fresh(), code.fresh()
    code.do(f"br {Bool.of(condition)}, label {inside}, label {after}")
    code.start(inside)
    yield
    code.do(f"br label {after}")
    code.start(after)


def either(condition: Bool | bool) -> Iterator[bool]:
    """`for holds in either(condition):` writes its body for each case that can arise, like `if` and `else`."""
    if isinstance(condition, bool):
        yield condition
        return
    code = module()
    then, otherwise, after = code.fresh(), code.fresh(), code.fresh()
    code.do(f"br {condition}, label {then}, label {otherwise}")
    for block, holds in [(then, True), (otherwise, False)]:
        code.start(block)
        yield holds
        code.do(f"br label {after}")
    code.start(after)


def branch(condition: Bool | bool, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """The values of one of two functions, like `lax.cond`. For a Python bool, only that one is written."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    arms = []
    for holds in either(condition):
        leaves, tree = _flatten(then() if holds else otherwise())
        arms.append([(as_value(leaf), module().block) for leaf in leaves])
    return tree.unflatten([first[0].emit(_phi(first, second)) for first, second in zip(*arms, strict=True)])


@contextlib.contextmanager
def _counting(start: Index, stop: Index, step: Index, initial: list[Value]) -> Iterator[tuple[Int, list, list]]:
    """Gives the index, the carried values for the body to replace, and a list that will hold their last values."""
    code = module()
    first = [Int.of(start), *initial]
    before, inside, after = code.block, code.fresh(), code.fresh()
    is_certain = isinstance(start, int) and isinstance(stop, int) and start < stop
    code.do(f"br label {inside}" if is_certain else f"br {Int.of(start) < stop}, label {inside}, label {after}")
    code.start(inside)
    top = len(code.lines)
    code.lines.extend([""] * (len(first) + 1))  # for the phi nodes and the index, which depend on the body
    current = [type(value)(code.fresh()) for value in first]
    index, carried, results = Int(code.fresh()), current[1:], list[Value]()
    loops = code.loops = code.loops + 1
    yield index, carried, results
    following = Int.emit(f"add nsw {current[0]}, {Int.of(step).name}")
    last = [following, *(value.of(update) for value, update in zip(initial, carried, strict=True))]
    code.do(f"br {following < stop}, label {inside}, label {after}")
    phis = [_phi((old, before), (new, code.block)) for old, new in zip(first, last)]
    code.lines[top : top + len(phis)] = [f"{value.name} = {phi}" for value, phi in zip(current, phis)]
    # LLVM's strength reduction takes a third of the time to compile, and pays only in innermost loops.
    copy = f"add {current[0]}, 0" if code.loops == loops else current[0].hidden
    code.lines[top + len(phis)] = f"{index.name} = {copy}"
    code.start(after)
    results.extend(last[1:] if is_certain else [value.emit(phi) for value, phi in zip(initial, phis[1:])])


def _flatten(values: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(values)


def _phi(*arrivals: tuple[Value, str]) -> str:
    return f"phi {arrivals[0][0].type()} " + ", ".join(f"[{value.name}, {block}]" for value, block in arrivals)
