"""Record from the installed torch when the result of each op and overload shares memory with an argument.

Ops are tried on the calls that OpInfo's samples make, on those with other strides, dtypes and small numbers, and on
calls made up from their schemas. An op that no call succeeds on is what its schema says; if it is made of other ops,
which a schema does not bind, it is `unknown`. It takes five minutes; with the names of some ops, only those are tried.
"""

import contextlib
import itertools
import multiprocessing
import random
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from exjax.frontends.common.sharing import RULES
from exjax.frontends.common.strides import Strides
from exjax_ir.schema import op_names, torch_schema

TABLE = Path(__file__).parent.parent / "src/exjax/frontends/common/sharing.txt"
SAMPLES, MADE_UP, SECONDS = 30, 400, 20
SHAPES = [(), (1,), (3,), (3, 3), (1, 3), (2, 3, 4), (2, 3, 4, 4), (1, 1, 4, 4), (2, 3, 1, 1), (2, 3, 2, 2, 2)]
FORMATS = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format]
CHOICES = {
    "int": [0, 1, 2, -1],
    "float": [0.0, 0.5, 1.0],
    "Scalar": [0, 1, 2],
    "bool": [False, True],
    "ScalarType": [torch.float32, torch.float64],
    "MemoryFormat": FORMATS,
    "Device": [torch.device("cpu"), torch.device("meta")],
    "Layout": [torch.strided],
    "str": [
        "ij",
        "ii",
        "ii->i",
        "ij->ji",
        "...",
        "...->",
        "i...->...i",
        "i...->i",
        "ij,jk",
        "i,i->i",
        "none",
        "constant",
    ],
}


class Seen(NamedTuple):
    """One result of a call, beside one tensor that it was given. `is_paired`: the only one, or in the same place."""

    name: str
    is_paired: bool
    shares: bool
    is_itself: bool
    call: tuple


class Calls(TorchDispatchMode):
    """In inference mode, ops arrive here before they are decomposed, as they do in an export."""

    def __init__(self):
        super().__init__()
        self.by_op = defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        names = [argument.name for argument in op._schema.arguments]
        self.by_op[str(op)].append({**dict(zip(names, args)), **(kwargs or {})})
        return op(*args, **(kwargs or {}))


def call_layers():
    """What OpInfo has no sample of."""
    x, rnn = torch.rand(3, 2, 4), torch.nn.utils.rnn
    for layer in torch.nn.LSTM(4, 4), torch.nn.GRU(4, 4), torch.nn.RNN(4, 4), torch.nn.RNN(4, 4, nonlinearity="relu"):
        layer(x), rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, [3, 2]))[0])
    torch.nn.LSTMCell(4, 4)(x[0]), torch.nn.GRUCell(4, 4)(x[0]), rnn.pad_sequence([x]), rnn.pad_sequence([x, x])
    torch.ops.aten.embedding_bag.default(x[0], torch.tensor([0, 1]), torch.tensor([0]))
    x.bool() & x.bool() | x.bool() ^ x.bool()
    torch.ops.aten.nll_loss2d(x[None], torch.zeros(1, 2, 4).long())
    torch.ops.aten.stft.center(x.flatten(), 8, return_complex=True)


def sample_calls():
    calls = Calls()
    for info in op_db:
        dtype = next((dtype for dtype in (torch.float32, torch.int64, torch.complex64) if dtype in info.dtypes), None)
        for sample in info.sample_inputs("cpu", dtype) if dtype else ():
            with contextlib.suppress(Exception), torch.inference_mode(), calls:
                info.op(sample.input, *sample.args, **sample.kwargs)
    with torch.inference_mode(), calls:
        call_layers()
    return calls.by_op


def restrided(x, rng):
    """The same values, in other memory or another dtype."""
    order = rng.sample(range(x.ndim), x.ndim)
    order = [0, *range(2, x.ndim), 1] if x.ndim > 3 and rng.random() < 0.5 else order
    permuted = torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)
    apart = torch.stack([x, x], dim := rng.randint(0, x.ndim)).select(dim, 0)
    others = [x.bool(), x.long(), x.double(), x.half(), x.cfloat(), x.cfloat().conj(), x.cfloat().conj().imag]
    return rng.choice([x.clone(), permuted, permuted, apart, rng.choice(others) if x.is_floating_point() else x])


def made_up(parameter, shape, rng):
    base, is_list, _ = parameter.type.replace("Sym", "").replace("Int", "int").replace("?", "").partition("[")
    if parameter.type.endswith("?") and rng.random() < 0.5:
        return None
    if base == "Tensor":
        tensors = [restrided(torch.rand(rng.choice([shape] * 3 + SHAPES[:4])), rng) for _ in range(rng.randint(1, 2))]
        return tensors if is_list else tensors[0]
    item = rng.choice(CHOICES.get(base, [None]))
    if base == "int" and is_list:
        return rng.choice([shape, shape[-2:], shape[-1:], shape[::-1], [-1], [2, -1], *([item] * n for n in range(5))])
    return [item] * rng.randint(1, 3) if is_list else item


def trials(schema, samples, rng):
    for args in samples:
        with contextlib.suppress(RuntimeError):  # a sparse sample
            yield from (pytree.tree_map_only(torch.Tensor, lambda x: restrided(x, rng), args) for _ in range(3))
        for name, parameter in schema.parameters.items():
            yield {**args, name: made_up(parameter, rng.choice(SHAPES), rng)}
    for _ in range(MADE_UP):
        shape = rng.choice(SHAPES)
        yield {name: made_up(parameter, shape, rng) for name, parameter in schema.parameters.items()}


def strides_of(x):
    return Strides(tuple(x.shape), x.stride(), 0, x.dtype, x.device.type, is_lazy=x.is_conj() or x.is_neg())


def dense_tensors(tree):
    tensors = [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested]


def observe(op, schema, args):
    # The parser of arguments knows `self` only by position.
    positional = list(
        itertools.takewhile(args.__contains__, [n for n, p in schema.parameters.items() if not p.keyword_only])
    )
    results = op(*map(args.get, positional), **{name: args[name] for name in args if name not in positional})
    named = {n: str(a).removeprefix("torch.") if isinstance(a, torch.memory_format) else a for n, a in args.items()}
    bound = schema.bind((), named)
    for (index, y), (name, argument) in itertools.product(enumerate(dense_tensors(results)), args.items()):
        for place, x in enumerate(dense_tensors(argument)):
            if x.numel() and y.numel():
                is_paired = isinstance(argument, torch.Tensor) or place == index
                call = bound, strides_of(x), strides_of(y)
                yield Seen(name, is_paired, torch._C._is_alias_of(x, y), x is y, call)


def explain(seen):
    """The rule, the operands, and whether the operand itself is returned."""
    shared = [item for item in seen if item.shares]
    names = list(dict.fromkeys(item.name for item in shared))
    if len(names) == 1 and all(item.is_paired for item in shared):
        paired = [item for item in seen if item.name == names[0] and item.is_paired]
        alike = [item.is_itself for item in shared if RULES["same_type"](*item.call)]
        for name, rule in RULES.items():
            if all(rule(*item.call) in (item.shares, None) for item in paired):
                return f"{name} {names[0]}" + " itself" * (name != "unknown" and bool(alike) and all(alike))
    return f"unknown {','.join(names)}" if names else ""


def findings(name, samples):
    """What the samples show, and then what all calls do; `None` where none succeeds."""
    namespace, packet, overload = name.split(".")
    op, schema, seen = getattr(getattr(getattr(torch.ops, namespace), packet), overload), torch_schema(name), []
    torch.manual_seed(0)
    rng = random.Random(0)
    samples = rng.sample(samples, min(len(samples), SAMPLES))
    for calls in samples, trials(schema, samples, rng):
        for args in calls:
            with contextlib.suppress(Exception):
                seen += list(observe(op, schema, args))
        yield explain(seen) if seen else None


def untried(name):
    schema = torch_schema(name)
    operands = [name for name, parameter in schema.parameters.items() if parameter.type.startswith("Tensor")]
    if schema.is_view:
        return f"always {operands[0]}"
    qualified = name.replace(".", "::", 1).removesuffix(".default")
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CompositeImplicitAutograd")
    return f"unknown {','.join(operands)}" if is_composite else ""


def takes_and_gives_tensors(name):
    schema = torch_schema(name)
    lists = schema.parameters.values(), schema.returns
    return not schema.written and all(any(p.type.startswith("Tensor") for p in items) for items in lists)


def work(names, samples, pipe):
    for name in names:
        for line in findings(name, samples[name]):
            pipe.send(line)


def lines(names, samples):
    """In a child process, since some kernels crash or hang on arguments that they do not check."""
    while names:
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=work, args=(names, samples, theirs))
        child.start()
        theirs.close()
        alive = True
        while names and alive:
            name, *names = names
            line = None
            try:
                for _ in range(2):
                    if not ours.poll(SECONDS):
                        raise EOFError
                    line = ours.recv()
            except EOFError:
                alive = False
            if line := untried(name) if line is None else line:
                yield f"{name} {line}\n"
        child.kill()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    aten = sorted(name for name in op_names() if name.startswith("aten.") and takes_and_gives_tensors(name))
    kept = [
        line for line in TABLE.read_text("utf-8").splitlines(True) if sys.argv[1:] and line.split()[0] not in sys.argv
    ]
    TABLE.write_text("".join(sorted([*kept, *lines(sys.argv[1:] or aten, sample_calls())])), "utf-8")
