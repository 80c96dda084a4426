"""Which method of a program a Flax module runs, given the attributes that `train()` and `eval()` set."""

from exjax.frontends.pt2.modes import TRAINING_METHOD
from exjax.lowering.target import Target
from exjax.runtime.calling import randomness
from exjax.runtime.pure import Differentiable
from exjax.runtime.pure_options import methods_of_modes
from exjax.runtime.training_mode import updates_statistics
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Node
from exjax_ir.program import DEFAULT_METHOD, InputKind, OutputKind, Program


class Modes:
    """`runnable` is the program, or its scanned form. Only the program itself still shows what is switched off."""

    def __init__(self, program: Program, runnable: Program, target: Target) -> None:
        names = methods_of_modes(program)
        has_both = len(names) > 1
        self._functions = {name: Differentiable(runnable.method(name), target) for name in names}
        self.written = {name: runnable.method(name).mutated(OutputKind.BUFFER_MUTATION) for name in names}
        self.draws = any(function.draws for function in self._functions.values())
        nodes = list(program.method(names[-1]).graph.walk())
        self._dropout = next(filter(randomness.is_dropout, nodes), None)
        self._batch_norm = next(filter(updates_statistics, nodes), None)
        # Whether the program's own method is in training mode.
        self.trains = program.name == TRAINING_METHOD if has_both else bool(self._dropout or self._batch_norm)
        self.ignores_train = not has_both and not self.trains and any(map(_may_have_modes, nodes))
        self._stays_off = next(filter(_is_switched_off, nodes), None) if self.ignores_train else None
        on_host = {name for function in self._functions.values() for name in function.inputs_on_host}
        self.buffers_on_host = [
            name
            for name, value in runnable.inputs(InputKind.BUFFER).items()
            if name in on_host and name not in runnable.written_buffers and not value.tensor.is_floating
        ]

    def choose(self, deterministic: bool, use_running_average: bool) -> tuple[str, Differentiable]:
        switches = [(self._dropout, deterministic), (self._batch_norm, use_running_average)]
        active = [(node, bool(is_off)) for node, is_off in switches if node]
        switched_off = [node for node, is_off in active if is_off]
        if len(self._functions) == 1:
            if switched_off:
                raise UnsupportedError(
                    f"eval() cannot switch off {switched_off[0]!r}: the export fixed the model in training mode. Call "
                    "train(), or export it in eval mode. For both modes, pass the torch module itself: "
                    "exjax.to_flax(model, args)"
                )
            if self._stays_off and not deterministic:
                raise UnsupportedError(
                    f"train() cannot switch on {self._stays_off!r}: the export fixed the model in eval mode. To train "
                    "it so, call eval() on this module. For both modes, pass the torch module itself: "
                    "exjax.to_flax(model, args)"
                )
            return next(iter(self._functions.items()))
        if 0 < len(switched_off) < len(active):
            raise UnsupportedError(
                "deterministic and use_running_average differ, but dropout and batch norm switch together. To train "
                "with batch norm fixed, have the torch module's train() leave it in eval mode"
            )
        name = DEFAULT_METHOD if (switched_off if active else deterministic) else TRAINING_METHOD
        return name, self._functions[name]


def _is_switched_off(node: Node) -> bool:
    """Whether it is a dropout, or a norm with running statistics, in eval mode."""
    is_dropout = node.args.get("train") is False and bool(node.args.get("p") or node.args.get("dropout"))
    return is_dropout or node.args.get("running_mean") is not None


def _may_have_modes(node: Node) -> bool:
    """A decomposed export keeps only a copy where dropout was, and an edge program may have folded its batch norms."""
    has_switch = not node.args.keys().isdisjoint(["train", "dropout_p", "running_mean"])
    return has_switch or node.edge or node.op == "aten.clone.default"
