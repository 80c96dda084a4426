"""The record stage of the zoo: a model is a case with one sample."""

import torch
from torch.utils import _pytree as pytree

from tests.conformance.exporting import export, to_numpy
from tests.zoo.models import build


def record(case):
    module, args, kwargs = build(case.name, getattr(torch, case.dtype))
    if (case.name, case.form) == ("gpt2", "decomposed"):
        module.set_attn_implementation("eager")  # torch fails to decompose a view of GPT-2's fused attention
    with torch.no_grad():
        outputs = [y for y in pytree.tree_leaves(module(*args, **kwargs)) if y is not None]
    inputs = [*args, *kwargs.values()]
    ops = export(module, args, kwargs, case, case.program)
    arrays = {f"input.{i}": to_numpy(x) for i, x in enumerate(inputs)}
    arrays |= {f"output.{i}": to_numpy(y) for i, y in enumerate(outputs)}
    case.save({"ops": ops, "positional": len(args), "keywords": list(kwargs)}, arrays)
