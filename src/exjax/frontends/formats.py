"""Reading a file, whose kind is told by its content. Only the reader that it needs is imported."""

import numpy as np

from exjax._support.mapped import MappedFile
from exjax.frontends.common.nibbles import with_nibbles
from exjax.frontends.pte.container import Container, is_ptd, is_pte
from exjax_ir.errors import FormatError, InputError
from exjax_ir.program import Program


def read_program(file: MappedFile, method: str | None, external: dict[str, np.ndarray] | None, verify: bool) -> Program:
    if is_pte(file[:8]):
        from exjax.frontends.pte.model import read_pte

        return with_nibbles(read_pte(Container(np.frombuffer(file, np.uint8), external), method))
    if file[:4] == b"GGUF":
        raise FormatError(
            "this is a GGUF file, with weights but no graph; use exjax.from_transformers or `exjax convert`"
        )
    program = None
    if file[8:9] == b"{":
        from exjax.saving.file import read_exjax

        program = read_exjax(np.frombuffer(file, np.uint8), check_types=verify)
    elif file[:2] == b"PK":
        from exjax.frontends.pt2.archive import read_pt2

        program = read_pt2(file, verify)
    if program is None:
        raise FormatError(_describe_other(file[:64]))
    file.has_all_checksums = bool(file.checksums)
    if external is not None:
        raise InputError("this is not a .pte file, so it holds its weights; omit data=")
    return with_nibbles(program if method is None else program.method(method))


def _describe_other(head: bytes) -> str:
    from exjax.frontends.pt2.archive import HOW_TO_EXPORT

    if is_ptd(head):
        return 'this is a .ptd file, with weights but no graph; call exjax.load("model.pte", data="weights.ptd")'
    if head[8:9] == b"{":
        return f"this is a bare safetensors file, with weights but no graph. {HOW_TO_EXPORT}"
    if head.startswith(b"\x80"):
        return f"this is a pickle, such as a torch.save checkpoint, which exjax never opens. {HOW_TO_EXPORT}"
    if head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a", b"\x42"):
        return f"this is an ONNX file. {HOW_TO_EXPORT}"
    return f"this is not an exported program; it starts with {head[:16]!r}"
