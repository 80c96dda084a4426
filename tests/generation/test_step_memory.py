"""A step for one token runs in a loop, and XLA must not prepare whole weights before it."""

from dataclasses import replace

import numpy as np
import pytest

from exjax.generation.model import Model
from exjax.generation.steps import Numbers
from exjax.ir import InputKind, ProgramBuilder, ops
from tests.generation import toy
from tests.native.formats import BFLOAT16
from tests.native.harness import normal
from tests.selection import slow


@pytest.mark.parametrize("is_tied", [False, slow(True)])
def test_only_the_rows_of_a_bfloat16_table_that_are_read_are_widened(is_tied, on_cpu):
    table, like = normal(toy.VOCABULARY, 4096).astype(BFLOAT16), toy.program(cache=None)
    b, aten = ProgramBuilder(), ops.aten
    _, _, ids = (b.placeholder(value.name, value.type) for value in like.user_inputs.values())
    rows = b.cast(b.placeholder("table", table, InputKind.PARAMETER), np.float32)
    head = rows if is_tied else b.placeholder("head", np.float32(table), InputKind.PARAMETER)
    hidden = b.call_operator(aten.select.int, (b.call_operator(aten.embedding.default, (rows, ids)), 1, 0))
    b.output([b.call_operator(aten.linear.default, (hidden, head))])
    model = Model(replace(b.get_program(like.call), attachments=like.attachments))
    outputs, _ = model.step(np.array([[5]]), Numbers(0, 0, 0), model.zeros(1, model.capacity(1)))
    assert outputs.best[0, 0] == 5
    (executable,) = (executable for table in model.loaded.tables for executable in table.executables.values())
    assert executable.memory < table.nbytes / 4
