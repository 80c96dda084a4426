"""What the stack traces of an export's nodes show: their source lines, custom functions and reentrant checkpoints.

A plain export keeps only the frames of functions named `forward`. Each module on the node's stack accounts for one,
and so does each line that calls or passes `forward` by name. One that is left over is the forward of a custom function,
unless its lines show a module that the model has not registered.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exjax.frontends.pt2.lost import Loss
from exjax.frontends.pt2.serde import Json
from exjax_ir.graph import Source

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n(?: {4}(.*))?')
_IN_TORCH = re.compile(r"^<eval_with_key>|(^|/)torch/")
_CHECKPOINT = "torch/utils/checkpoint.py"
# Dynamo, which traces strict exports and the bodies of branches, runs a custom function from here.
_DYNAMO_FUNCTION = "torch/_functorch/autograd_function.py"
# Files in which every `forward` is a module's. Models call transformers' activations without registering them.
_ONLY_MODULES = re.compile(r"(^|/)(torch/(ao/)?nn/(?!.*_functions\.py)|transformers/activations\.py$)")
_CALLS_FORWARD, _CALLS_APPLY = re.compile(r"\bforward[(,]"), re.compile(r"\.apply\(")
_CALLS_APPLY_OF_A_CLASS = re.compile(r"\b_*[A-Z]\w*\.apply\(")
_CALLS_A_NEW_MODULE = re.compile(r"\b_*[A-Z]\w*\([^()]*\)\(")
# The forward of a custom function is static, and has no keywords to pass on.
_IN_A_METHOD, _IN_A_FUNCTION = re.compile(r"\bself\b|\(\*args, \*\*kwargs\)"), re.compile(r"\bctx\b")
_REMEDY = "exjax.from_torch on the module keeps it"


class _Frame(NamedTuple):
    path: str = ""
    line: str = "0"
    function: str = ""
    code: str = ""

    @property
    def file(self) -> str:
        return self.path.replace("\\", "/")


class _Stack(NamedTuple):
    frames: tuple[_Frame, ...]
    modules: str

    @property
    def call(self) -> tuple[object, ...]:
        """The same for all nodes that one call of the innermost function makes itself."""
        return self.frames[:-1], self.modules

    @property
    def forwards(self) -> list[int]:
        """The places of the frames that run a model's `forward`."""
        frames = enumerate(self.frames)
        return [p for p, frame in frames if frame.function == "forward" and not _is_scaffolding(frame.file)]

    @property
    def surplus(self) -> int:
        """How many more of those there are than modules. A node in a branch has no modules to count."""
        return len(self.forwards) - len(self.modules.split(";")) if self.modules else 0


class Traces:
    def __init__(self, graph: Json) -> None:
        stacks = {_stack_of(node) for node in walk(graph)}
        plain = [stack for stack in stacks if stack.modules and stack.surplus == 0]
        self._in_modules = {stack.frames[place] for stack in plain for place in stack.forwards}
        self._methods = {stack.call for stack in stacks if stack.frames and _IN_A_METHOD.search(stack.frames[-1].code)}
        self._function_call = functools.cache(self._find_function_call)

    def function_around(self, node: Json) -> Loss | None:
        """The call of a custom function that the node is a part of."""
        stack = _stack_of(node)
        callers = self._function_call(stack) or (stack.frames if _is_returned_input(node, stack) else ())
        if not callers:
            return None
        frame = _model_frame(callers)
        place = f"{frame.file.rpartition('/')[2]}:{frame.line}" + f", `{frame.code}`" * bool(frame.code)
        cause = f"the export has lost the backward of a custom autograd.Function or a hook ({place}); {_REMEDY}"
        return Loss(cause, (callers, stack.modules))

    def _find_function_call(self, stack: _Stack) -> tuple[_Frame, ...]:
        """The frames that lead to the outermost custom function; none if there is none."""
        frames = stack.frames
        for place, frame in enumerate(frames):
            if frame.file.endswith(_DYNAMO_FUNCTION):
                return frames[:place]
        forwards, surplus = stack.forwards, stack.surplus
        callers = {place: frames[place - 1].code for place in forwards[1:]}
        unexplained = surplus - sum(map(_spells_forward, callers.values()))
        for place, caller in callers.items():
            frame, is_innermost = frames[place], place == forwards[-1]
            is_method = stack.call in self._methods if place == len(frames) - 1 else _IN_A_METHOD.search(frame.code)
            if frame in self._in_modules or _ONLY_MODULES.search(frame.file) or _spells_forward(caller):
                is_function = False
            elif is_method:  # older functions name their context `self`
                is_function = unexplained > 0 and bool(_CALLS_APPLY_OF_A_CLASS.search(caller))
            elif _CALLS_APPLY.search(caller):
                is_function = surplus > 0
            else:  # called through a helper, or by another name
                may_be_module = not is_innermost or _CALLS_A_NEW_MODULE.search(caller)
                is_function = unexplained > 0 and (not may_be_module or bool(_IN_A_FUNCTION.search(frame.code)))
            if is_function:
                return frames[:place]
        return ()


def source_of(node: Json) -> Source:
    return _source(_stack_of(node))


@functools.lru_cache(maxsize=1024)
def _source(stack: _Stack) -> Source:
    frame, module = _model_frame(stack.frames), stack.modules.rpartition(";")[2].split(",")
    return Source(frame.path, int(frame.line), frame.code, module[1] if len(module) > 2 else "")


def _model_frame(frames: Sequence[_Frame]) -> _Frame:
    """The innermost one outside torch itself, which is the model's own line."""
    own = [frame for frame in frames if not _IN_TORCH.search(frame.file)]
    return (own or frames or [_Frame()])[-1]


def is_in_checkpoint(node: Json) -> bool:
    """Only the reentrant kind has a frame named `forward`."""
    return any(frame.file.endswith(_CHECKPOINT) and frame.function == "forward" for frame in _stack_of(node).frames)


def is_in_dynamo_function(node: Json) -> bool:
    return any(frame.file.endswith(_DYNAMO_FUNCTION) for frame in _stack_of(node).frames)


def walk(graph: Json) -> Iterator[Json]:
    """Every node, nested ones included."""
    for node in graph["nodes"]:
        yield node
        for nested in nested_graphs(node):
            yield from walk(nested["graph"])


def nested_graphs(node: Json) -> list[Json]:
    return [named["arg"]["as_graph"] for named in node["inputs"] if "as_graph" in named["arg"]]


def _is_scaffolding(file: str) -> bool:
    return file.startswith("<eval_with_key>") or "torch/_dynamo/" in file or file.endswith(_CHECKPOINT)


def _spells_forward(code: str) -> bool:
    return bool(_CALLS_FORWARD.search(code)) and not _CALLS_APPLY.search(code)


def _is_returned_input(node: Json, stack: _Stack) -> bool:
    """Where a custom function returns its input, autograd adds `x.view_as(x)`, which no line of the model has."""
    if not node["metadata"].get("torch_fn", "").endswith(".view_as") or not stack.frames:
        return False
    code, operands = stack.frames[-1].code, [named["arg"] for named in node["inputs"]]
    is_decomposed = "as_tensor" not in operands[-1]
    return "view_as" not in code and (bool(_CALLS_APPLY.search(code)) if is_decomposed else operands[0] == operands[-1])


def _stack_of(node: Json) -> _Stack:
    metadata = node["metadata"]
    return _Stack(_frames(metadata.get("stack_trace", "")), metadata.get("nn_module_stack", ""))


@functools.lru_cache(maxsize=1024)
def _frames(stack_trace: str) -> tuple[_Frame, ...]:
    found = _FRAME.findall(stack_trace + "\n")
    return tuple(_Frame(path, line, function, code.strip()) for path, line, function, code in found)
