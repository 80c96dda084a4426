"""Which of a `.pt2`'s sample inputs were one tensor.

They are a `torch.save` archive. Its pickle is never loaded: its opcodes are followed only to draw an outline of what
holds what, in which a name is a string and a call is a list of its arguments.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import pickletools
import zipfile
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import xxhash

from exjax_ir.errors import FormatError
from exjax_ir.program import InputKind, InputSpec, Program, Tree

MAX_PICKLE_BYTES = 4 * 2**20


@dataclass(eq=False)
class _Outline:
    """One pickled object: its items or arguments, and its entries or attributes. A tensor has its storage's key."""

    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
    storage: str | None = None

    def update(self, keys_and_values: list[Any]) -> None:
        self.entries.update(zip(keys_and_values[::2], keys_and_values[1::2]))


def identify_saved(file: IO[bytes], program: Program, specs: Collection[InputSpec]) -> dict[InputSpec, Hashable]:
    """A pickle writes a tensor once and then refers to it. A weight is saved elsewhere, so only its bytes can tell."""
    with zipfile.ZipFile(file) as archive:
        pickle = next(info for info in archive.infolist() if info.filename.endswith("/data.pkl"))
        if pickle.file_size > MAX_PICKLE_BYTES:
            raise FormatError(f"the list of its sample inputs is larger than the limit of {MAX_PICKLE_BYTES >> 20} MiB")
        with open_entry(archive, pickle) as entry:
            args, kwargs = _outline(entry.read(pickle.file_size)).items
        arguments = _Outline(entries={**dict(zip(program.call.arguments.keys, args.items)), **kwargs.entries})
        samples = dict(zip(program.user_inputs, _leaves(program.call.arguments, arguments)))
        inputs = {spec: samples[spec.name] for spec in specs if spec.kind is InputKind.USER_INPUT}
        inputs = {spec: sample for spec, sample in inputs.items() if isinstance(sample, _Outline) and sample.storage}
        weights = [spec for spec in specs if spec.kind is not InputKind.USER_INPUT]
        folder = pickle.filename.removesuffix(".pkl")
        return {**inputs, **_equal_samples(archive, folder, program, inputs, weights)}


def _equal_samples(
    archive: zipfile.ZipFile, folder: str, program: Program, inputs: dict[InputSpec, _Outline], weights: list[InputSpec]
) -> dict[InputSpec, _Outline]:
    """The sample that has the type and the bytes of each weight. One number, as a counter's 0, may be so by chance."""
    values = dict(zip(program.graph_signature.input_specs, program.graph.inputs))
    arrays = {spec: program.weights[spec.name] for spec in weights}
    arrays = {spec: array for spec, array in arrays.items() if array.size > 1 and array.flags.c_contiguous}
    sizes = {array.nbytes for array in arrays.values()}
    digest, by_content = functools.cache(functools.partial(_digest, archive)), {}
    for spec, sample in inputs.items():
        info = archive.getinfo(f"{folder}/{sample.storage}")
        if info.file_size in sizes:
            by_content[values[spec].type, digest(info)] = sample
    contents = {
        spec: (values[spec].type, xxhash.xxh3_128_digest(array.view("uint8").data))
        for spec, array in arrays.items()
        if by_content
    }
    return {spec: by_content[content] for spec, content in contents.items() if content in by_content}


def open_entry(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """torch writes a checksum of 0 when it is told to skip them, and zipfile skips one only if there is none."""
    if not info.CRC:
        info = copy.copy(info)
        del info.CRC
    return archive.open(info)


def _digest(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    with open_entry(archive, info) as entry:
        return hashlib.file_digest(entry, xxhash.xxh3_128).digest()  # type: ignore[call-overload]


def _leaves(tree: Tree, part: Any) -> Iterator[Any]:
    """What the outline has at each leaf of the tree; `None` inside a class that is pickled in another shape."""
    if tree.kind == "leaf":
        yield part
        return
    outline = part if isinstance(part, _Outline) else _Outline()
    if not outline.entries and len(outline.items) == len(tree.children):
        children = outline.items
    else:
        children = [outline.entries.get(key) for key in tree.keys or range(len(tree.children))]
    for child, item in zip(tree.children, children):
        yield from _leaves(child, item)


def _outline(pickle: bytes) -> _Outline:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickle):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif opcode.name != "STOP":
            taken = opcode.stack_before
            is_marked = pickletools.markobject in taken
            start = marks.pop() - taken.index(pickletools.markobject) if is_marked else len(stack) - len(taken)
            operands, stack[start:] = stack[start:], []
            stack += [_result(opcode.name, argument, operands)] * len(opcode.stack_after)
    return stack[-1]


def _result(opcode: str, argument: Any, operands: list[Any]) -> Any:
    match opcode, operands:
        case "APPEND" | "APPENDS", [_Outline() as container, *items]:
            container.items += items
        case "SETITEM" | "SETITEMS", [_Outline() as container, *keys_and_values]:
            container.update(keys_and_values)
        case "BUILD", [_Outline() as container, state]:
            # A class with slots has a pair for its state: its dict, and its slots.
            attributes = state.items[-1] if isinstance(state, _Outline) and state.items else state
            if isinstance(attributes, _Outline) and not container.entries:
                container.entries = attributes.entries
        case "BINPERSID", [_Outline(items=["storage", _, str() as key, *_])]:
            return _Outline(storage=key)
        case "REDUCE" | "NEWOBJ", [maker, _Outline(items=arguments)]:
            return _call(maker, arguments)
        case _:
            return _Outline(operands) if argument is None else argument
    return container


def _call(maker: Any, arguments: list[Any]) -> _Outline:
    """A tensor is rebuilt from its storage, a parameter from a tensor, and a subclass from another such call."""
    match maker, arguments:
        case "torch._tensor _rebuild_from_type_v2", [_, _, _Outline(items=[_Outline(storage=storage), *_]), *_]:
            return _Outline(storage=storage)
        case str(), [_Outline(storage=storage), *_] if maker.startswith("torch._utils _rebuild_"):
            return _Outline(storage=storage)
    return _Outline(arguments)
