"""All the code that a generator has on the device, in the forms that suit its pace."""

from exjax.generation import rows, rules, sampling, steps
from exjax.generation.methods import Methods
from exjax.generation.pace import Pace
from exjax.generation.shards import Shards
from exjax.runtime.loaded import Function, LoadedProgram


def functions_for(loaded: LoadedProgram, methods: Methods, pace: Pace, shards: Shards) -> dict[str, Function]:
    """A step or an encoder has its method's name. Each is compiled when it is first needed."""
    jit, loops = loaded.jit, pace.loops
    step, run = map(shards.with_whole_logits, (steps.step, steps.run))
    # To slice a block from rows that are split over a mesh, XLA would gather them all.
    copy_positions = rows.copy_positions_in_blocks if loops and not shards.mesh else rows.copy_positions
    return {
        **{name: jit(step, name, donate=["cache", "state"]) for name in {*methods.steps.values()}},
        **{name: jit(steps.encode, name, donate=["cache"]) for name in {*methods.encoders.values()}},
        "run": jit(run, "forward", donate=["cache", "state"]),
        "sample": jit(sampling.sample_with_loops if loops else sampling.sample),
        "apply_marks": jit(rules.apply_marks),
        "clear": jit(rows.clear_in_blocks if loops else rows.clear, donate=["arrays"]),
        "copy_positions": jit(copy_positions, donate=["arrays"]),
        "copy_state": jit(rows.copy_state, donate=["arrays"]),
        "copies": jit(rows.copies),
        "zeroed": jit(rows.zeroed, donate=["arrays"]),
    }
