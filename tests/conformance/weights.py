"""Turns inputs of a loaded program into weights, so that one export also tests folding and packing."""

from dataclasses import replace

from exjax_ir.program import CallSpec, InputKind, OutputKind

# These take the bias first, and a layer's input second.
_BIAS_FIRST = ("addmm", "addmv", "addbmm", "baddbmm")


def input_choices(case, mode):
    """For each run of a sample, the positions of the tensors that stay inputs. `None` stands for all."""
    if mode == "weights":
        return [{0}, {1}] if case.info["base"] in _BIAS_FIRST else [{0}]
    return [set()] if mode == "constants" else [None]


def with_weights(program, arrays, is_weight):
    """Return the program, and those of `arrays` that it still takes. An input that it writes stays an input."""
    written = program.mutated(OutputKind.USER_INPUT_MUTATION)
    given = dict(zip(program.user_inputs, arrays, strict=True))
    weights = {name: given[name] for name, flag in zip(given, is_weight, strict=True) if flag and name not in written}
    names = [name for name in given if name not in weights]
    specs = tuple(
        replace(spec, kind=InputKind.CONSTANT_TENSOR) if spec.name in weights else spec
        for spec in program.graph_signature.input_specs
    )
    types = {name: value.tensor for name, value in program.user_inputs.items() if name in weights}
    program = replace(
        program,
        graph_signature=replace(program.graph_signature, input_specs=specs),
        weights={**program.weights, **{name: x.transpose(types[name].dim_order) for name, x in weights.items()}},
        call=replace(CallSpec.flat(names, 0), result=program.call.result),
    )
    return program, [given[name] for name in names]
