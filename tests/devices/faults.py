"""What would make a program slow on an accelerator, or keep it from running, as its text shows.

Each check gives a line for each kind of fault that it finds, and so nothing for a good program. Those that take
`text` read StableHLO, and those that take a `Built` also read what XLA compiled, if it did.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

_PRODUCT = re.compile(r"(?:stablehlo\.(dot_general|convolution)|chlo\.(ragged_dot))\b(.*)")
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(complex<\w+>|\w+)>")
_OP = re.compile(r'= "?(?:stablehlo|chlo)\.(\w+)(.*)')
_HALVES = {"bf16", "f16"}
_OTHER_LIBRARY = re.compile(r'custom_call @"?((?:lapack|blas|exjax|cu|hip|__cudnn|__gpu|xla_\w*(?:cpu|gpu))[\w$]*)')

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*)", re.MULTILINE)
_VIEWS = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_WRITES_IN_PLACE = {"dynamic-update-slice", "scatter"}


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)

    def __str__(self):
        return f"{self.dtype}{list(self.shape)}"


class Product(NamedTuple):
    left: Array
    right: Array
    result: Array
    is_precise: bool  # whether it asks for more than the default precision
    is_outer: bool  # whether each sum has one term, as in a table of rotations

    @property
    def is_half(self):
        return self.left.dtype == self.right.dtype in _HALVES and not self.is_precise


def products(text):
    found = []
    for _, _, line in _PRODUCT.findall(text):
        left, right, *_, result = _tensors(line.rpartition(" : ")[2])
        summed = re.search(r"contracting_dims = \[([\d, ]*)\]", line)
        is_outer = "contracting_dims" in line and all(left.shape[dim] == 1 for dim in _numbers(summed[1]))
        found.append(Product(left, right, result, "HIGH" in line, is_outer))
    return found


def product_types(text):
    return {(each.left.dtype, each.right.dtype) for each in products(text)}


def wide_products(text):
    """Those of a half program that a GPU's tensor cores would not take as halves or as integers."""
    floats = (each for each in products(text) if "f" in each.left.dtype + each.right.dtype)
    return _counted(f"a product of {p.left} and {p.right}" for p in floats if not (p.is_half or p.is_outer))


def loops(built):
    """And conditionals. XLA makes loops of its own, as for some scatters, and unrolls others."""
    ops = launches(built.compiled) if built.compiled else re.findall(r"stablehlo\.(while|case|if)\b", built.text)
    names = {"while": "a loop", "conditional": "a conditional", "case": "a conditional", "if": "a conditional"}
    return _counted(names[op] for op in ops if op in names)


def without_cudnn(built):
    """Where cuDNN cannot be called, the JAX kernel takes its place and nothing says so."""
    text = built.compiled.as_text() if built.compiled else built.text  # on a mesh, only XLA's partitioner adds the call
    return [] if "__cudnn$fmha" in text else ["attention does not use cuDNN"]


def beyond_a_tpu(text, has_doubles=False):
    """64-bit floats, unless the model `has_doubles`, and calls of other platforms' libraries."""
    faults = [f"a call of {name}" for name in _OTHER_LIBRARY.findall(text)]
    for op, line in [] if has_doubles else _OP.findall(text):
        wide = [array for array in _tensors(line.rpartition(" -> ")[2]) if "f64" in array.dtype]
        # A Python number is float64 until it meets an array. XLA folds constants, which a loop only hands on.
        is_constant = all(name.startswith("cst") for name in re.findall(r"%(\w+)", line))
        if wide and not is_constant and op != "while":
            faults.append(f"{op} in {wide[0].dtype}")
        elif op == "bitcast_convert" and re.search(r"[fi]64>", line):  # a TPU holds 64 bits as two numbers
            faults.append("a bitcast of 64 bits")
    return _counted(faults)


def as_large_as(built, **sizes):
    """Temporaries with as many entries as one of the `sizes`, which are by name."""
    name = min(sizes, key=sizes.get)
    return _counted(f"{array} is as large as the {name}" for array in temporaries(built) if array.size >= sizes[name])


def squares(built, tokens):
    """Temporaries that have an entry for each pair of tokens, such as a mask or some heads' scores."""
    found = (array for array in temporaries(built) if array.shape.count(tokens) > 1)
    return _counted(f"{array} grows with the square of the length" for array in found)


def temporaries(built):
    """The arrays that the compiled code writes, but for its libraries' workspaces and what it updates in place.

    Before XLA has fused anything, any result may be one, unless it is only another shape of its operand.
    """
    if not built.compiled:
        lines = (line for op, line in _OP.findall(built.text) if op not in ("reshape", "dynamic_update_slice"))
        return [array for line in lines for array in _tensors(line.rpartition(" -> ")[2])]
    computations, arrays = _computations(built.compiled), []
    for each in _launched(computations):
        if each.op == "fusion":
            writers = _writers(computations[each.callee], "ROOT")
            arrays += [array for array, op in zip(each.results, writers) if op not in _WRITES_IN_PLACE]
        elif each.op == "custom-call":
            arrays += [array for array in each.results if array.dtype[1:] != "8" or len(array.shape) != 1]
        elif each.op not in {"while", "conditional", *_WRITES_IN_PLACE}:
            arrays += each.results
    return arrays


def launches(compiled):
    """The op of each kernel, loop or conditional, or the name of the library's function that it calls."""
    return [each.callee if each.op == "custom-call" else each.op for each in _launched(_computations(compiled))]


class _Instruction(NamedTuple):
    op: str
    results: list[Array]
    operands: list[str]
    callee: str | None
    applies: list[str]  # the computations that run within its own kernel


def _computations(compiled):
    """XLA's instructions, by the names of their computations and then by their own. The last is named ROOT."""

    def instruction(types, op, rest):
        results = [Array(dtype, _numbers(dims)) for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", types)]
        callee = re.search(r'(?:calls=%|custom_call_target=")([\w.$-]+)', rest)
        operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
        applies = re.findall(r"(?:calls|to_apply|select|scatter)=%([\w.-]+)", rest)
        return _Instruction(op, results, operands, callee and callee[1], [] if op == "call" else applies)

    return {
        computation: {"ROOT" if root else name: instruction(*rest) for root, name, *rest in _INSTRUCTION.findall(body)}
        for computation, body in _COMPUTATION.findall(compiled.as_text())
    }


def _launched(computations):
    inner = {name for body in computations.values() for each in body.values() for name in each.applies}
    outer = (body for name, body in computations.items() if name not in inner)
    return [each for body in outer for each in body.values() if each.op not in _VIEWS]


def _writers(body, name):
    """The op that makes each of an instruction's results."""
    if body[name].op in ("tuple", "bitcast"):
        return [op for operand in body[name].operands for op in _writers(body, operand)]
    return [body[name].op] * len(body[name].results)


def _tensors(text):
    return [Array(dtype, _numbers(dims)) for dims, dtype in _TENSOR.findall(text)]


def _numbers(text):
    return tuple(map(int, re.findall(r"\d+", text)))


def _counted(faults):
    return [fault if count == 1 else f"{fault} ({count} times)" for fault, count in Counter(faults).items()]
