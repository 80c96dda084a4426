"""Generators' programs that need no export.

The next token follows from the last one, from all in the cache, and from a state that each token is added to. All are
small whole numbers, so nothing is rounded, and a token that is read twice, left out or left over changes the answer.
"""

import json
from dataclasses import replace

import numpy as np

from exjax.ir import InputKind, ProgramBuilder, TensorType, ops, symbol
from exjax_ir.program import CallSpec, Tree, with_methods

VOCABULARY, WIDTH, MAX_LENGTH, POSITIONS = 64, 32, 4096, 100_000
TABLE, HEAD = np.random.default_rng(0).integers(-9, 10, (2, VOCABULARY, WIDTH)).astype(np.float32)
HEAD -= np.roll(HEAD, 1, 1)  # so that no token is likelier for all
BAD = VOCABULARY - 1  # a token that is NaN, and never the first of the best
TABLE[BAD], HEAD[BAD] = np.nan, HEAD[0]
_MODULUS = 101.0


def program(cache="dynamic", state=False, sizes=(), rows=None, **settings):
    """The `cache` is "dynamic", "fixed" or `None`. With `sizes`, a method takes one token or one of those."""
    first, *others = (
        _forward(cache, state, rows or symbol("rows"), size) for size in ((1, *sizes) if sizes else [symbol("n")])
    )
    lengths = {} if cache == "fixed" else {"default_length": MAX_LENGTH, "positions": POSITIONS}
    settings = {"vocabulary": VOCABULARY, **lengths, **settings}
    return replace(with_methods(first, others), attachments={"generation.json": json.dumps(settings)})


def _forward(has_cache, has_state, rows, tokens):
    """Its inputs are in another order than those of `from_transformers`, and only the arguments have their names."""
    b, aten = ProgramBuilder(), ops.aten
    positions = MAX_LENGTH if has_cache == "fixed" else symbol("positions")
    cache = [b.placeholder("a", TensorType("float32", (rows, 1, positions, WIDTH)))] if has_cache else []
    last = b.placeholder("b", TensorType("int64", (1,)))
    table = b.placeholder("table", TABLE, InputKind.PARAMETER)
    start = b.placeholder("c", TensorType("int64", (rows,)))
    ids = b.placeholder("d", TensorType("int64", (rows, tokens)))
    head = b.placeholder("head", HEAD, InputKind.PARAMETER)
    state = [b.placeholder("e", TensorType("float32", (rows, WIDTH)))] if has_state else []

    def call(op, *args):
        return b.call_operator(op, args)

    embedded = call(aten.embedding.default, table, ids)
    hidden = call(aten.select.int, call(aten.index_select.default, embedded, 1, last), 1, 0)
    if cache:
        new = call(aten.unsqueeze.default, embedded, 1)
        cache = [b.add("exjax.update_cache", cache[0].type, cache=cache[0], new=new, start=start)]
        places = call(aten.cumsum.default, call(aten.ones_like.default, call(aten.select.int, cache[0], 3, 0)), 2)
        stop = call(aten.view.default, call(aten.add.Tensor, start, call(aten.add.Scalar, last, 1)), [-1, 1, 1])
        mask = call(aten.mul.Scalar, call(aten.le.Tensor, places, stop), 1.0)  # which does not hide a NaN
        seen = call(aten.bmm.default, mask, call(aten.select.int, cache[0], 1, 0))
        hidden = call(aten.add.Tensor, hidden, call(aten.select.int, seen, 1, 0))
    if state:
        state = [call(aten.add.Tensor, state[0], call(aten.sum.dim_IntList, embedded, [1]))]
        hidden = call(aten.add.Tensor, hidden, state[0])
    b.output([call(aten.linear.default, call(aten.remainder.Scalar, hidden, _MODULUS), head), *cache, *state])

    leaf, caches = Tree(), Tree("list", (Tree(),) * len(cache))
    states = [Tree("list", (leaf,))] * len(state)
    names = ("cache", "last", "start", "input_ids", *["state"] * len(state))
    arguments = Tree("dict", (caches, leaf, leaf, leaf, *states), names)
    made = b.get_program(CallSpec(arguments, len(names), Tree("tuple", (leaf, caches, *states))))
    return replace(made, name=f"forward_{tokens}" if isinstance(tokens, int) and tokens > 1 else "forward")


def greedy(prompt, count, sums=1):
    """`sums` is 2 for a program with both a cache and a state."""
    tokens = list(prompt)
    for _ in range(count):
        hidden = TABLE[tokens[-1]] + sums * TABLE[tokens].sum(0)
        tokens.append(int(np.argmax(HEAD @ (hidden % _MODULUS))))
    return tokens[len(prompt) :]
