"""A generator's program that needs no export. The next token follows from the first one, in the cache, and the last."""

import json
from dataclasses import replace

import numpy as np

from exjax.ir import InputKind, ProgramBuilder, TensorType, ops, symbol
from exjax_ir.program import CallSpec, Tree

VOCABULARY, WIDTH, MAX_LENGTH = 64, 32, 4096
TABLE, HEAD = np.random.default_rng(0).standard_normal((2, VOCABULARY, WIDTH), "f")


def program():
    """Its inputs are in another order than those of `from_transformers`, and only the arguments have their names."""
    b, rows, aten = ProgramBuilder(), symbol("rows"), ops.aten
    cache = b.placeholder("a", TensorType("float32", (rows, 1, MAX_LENGTH, WIDTH)))
    last = b.placeholder("b", TensorType("int64", (1,)))
    table = b.placeholder("table", TABLE, InputKind.PARAMETER)
    start = b.placeholder("c", TensorType("int64", (rows,)))
    ids = b.placeholder("d", TensorType("int64", (rows, symbol("n"))))
    head = b.placeholder("head", HEAD, InputKind.PARAMETER)

    def call(op, *args):
        return b.call_operator(op, args)

    embedded = call(aten.embedding.default, table, ids)
    cache = b.add(
        "exjax.update_cache", cache.type, cache=cache, new=call(aten.unsqueeze.default, embedded, 1), start=start
    )
    first = call(aten.select.int, call(aten.select.int, cache, 1, 0), 1, 0)
    latest = call(aten.select.int, call(aten.index_select.default, embedded, 1, last), 1, 0)
    b.output([call(aten.linear.default, call(aten.add.Tensor, first, latest), head), cache])
    leaf, one = Tree(), Tree("list", (Tree(),))
    arguments = Tree("dict", (one, leaf, leaf, leaf), ("cache", "last", "start", "input_ids"))
    made = b.get_program(CallSpec(arguments, 4, Tree("tuple", (leaf, one))))
    return replace(
        made, attachments={"generation.json": json.dumps({"vocabulary": VOCABULARY, "prompt_limit": [4, ""]})}
    )


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(np.argmax(HEAD @ (TABLE[tokens[0]] + TABLE[tokens[-1]]))))
    return tokens[len(prompt) :]
