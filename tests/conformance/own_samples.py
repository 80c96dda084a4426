"""OpInfos of our own making. They are checked like PyTorch's, but are in no figure."""

import copy
import operator
from functools import partial

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

aten = torch.ops.aten
IDS = torch.tensor([3, 0, 3, 1, 4, 1])
FLOAT32 = _dispatch_dtypes([torch.float32])


def operator_with(name, calls, op=None, dtypes=FLOAT32):
    """`calls(t)` lists the arguments of each sample, where `t(*shape)` makes a tensor of the case's dtype."""

    def samples(_op, device, dtype, _requires_grad):
        tensor = partial(make_tensor, dtype=dtype, device=device, low=-2, high=2)
        return [SampleInput(first, args=tuple(rest)) for first, *rest in calls(lambda *shape: tensor(shape))]

    op = op or operator.attrgetter(name)(torch.ops)
    return OpInfo(name, op=op, dtypes=dtypes, sample_inputs_func=samples, supports_autograd="backward" not in name)


def aliases_of(op):
    """A default export keeps an alias such as `absolute` as it is written, so each needs its own kernel."""
    for alias in op.aliases:
        aliased = copy.copy(op)
        aliased.op, aliased.dtypes = alias.op, op.dtypes & set(FLOAT32)
        yield f"{op.full_name}.as.{alias.name}", aliased
