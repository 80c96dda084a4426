"""Tries damaged files under caps on memory and time, and prints a line for each. A crash or a hang ends the process."""

import gc
import json
import math
import os
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np

import exjax
from exjax_ir.shape.sizes import substitute, symbols_of
from exjax_ir.types import FixedType, ScalarType
from tests.fuzz.damage import damage

MEMORY_BYTES = 2 * 2**30
CPU_SECONDS = 10
STALLED_SECONDS = 300
CODE = ("/proc/", "/sys/", sys.prefix, sys.base_prefix, *(str(Path(path).parent) for path in exjax.__path__))


def damaged_file(reader, folder, number):
    rng = random.Random(f"{reader} {number}")
    return damage(reader, rng.choice(sorted(folder.glob("*.seed"))), rng)


def example(type):
    """An input of the type that the file asks for, unless that is huge: a user would not have one either."""
    if isinstance(type, FixedType):
        return type.value
    if isinstance(type, ScalarType):
        return {"float": 1.0, "bool": True}.get(type.kind, 4)
    try:
        shape = [int(substitute(size, dict.fromkeys(symbols_of(size), 4))) for size in type.shape]
    except (ArithmeticError, TypeError, ValueError):
        shape = []
    return np.ones(
        shape if all(size >= 0 for size in shape) and math.prod(filter(None, shape)) < 10**5 else (), type.dtype
    )


def arguments(tree, leaves):
    if tree.kind == "leaf":
        return next(leaves)
    items = [arguments(child, leaves) for child in tree.children]
    return dict(zip(tree.keys, items)) if tree.kind in ("dict", "record") else items


def attempt(path, tried):
    program = exjax.load(path)
    text = (str(program), repr((program.graph_signature, program.call, program.constraints)))
    if hash(text) in tried:
        return "repeated"
    tried.add(hash(text))
    inputs = arguments(program.call.arguments, (example(value.type) for value in program.user_inputs.values()))
    values, keys, count = list(inputs.values()), list(inputs), program.call.positional
    keywords = {key: value for key, value in zip(keys[count:], values[count:]) if isinstance(key, str)}
    results = exjax.compile(program)(*values[:count], **keywords)
    jax.block_until_ready(flattened(results))
    return "ran"


def flattened(result):
    """JAX sorts a dict's keys, which fails where they are of several types."""
    items = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else None
    return [result] if items is None else [leaf for item in items for leaf in flattened(item)]


def causes(error):
    return [error, *causes(error.__cause__)] if error else []


def outcome(path, tried):
    try:
        return attempt(path, tried), ""
    except exjax.PassError as error:
        return "fault", described(causes(error)[-1])
    except exjax.ExjaxError as error:
        # The cap stopped an allocation that nothing else would have.
        if not any(isinstance(cause, MemoryError) or "RESOURCE_EXHAUSTED" in str(cause) for cause in causes(error)):
            return "refused", ""
        return "fault", described(causes(error)[-1])
    except Exception as error:
        return "fault", described(error)


def described(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__} at {place}: {ascii(str(error))[:200]}"


def watch_paths(folder, strays):
    """Python itself reads source files, to import them or to show a traceback."""

    def hook(event, args):
        if event == "open" and not isinstance(args[0], int):
            path = os.fsdecode(args[0])
            is_code = path.startswith(CODE) or ".py" in path or path.startswith("<")
            if not path.startswith(str(folder)) and (not is_code or args[2] & (os.O_WRONLY | os.O_RDWR)):
                strays.extend([path] * ("__pycache__" not in path))

    sys.addaudithook(hook)


def main(reader, folder, start, stop):
    warnings.simplefilter("ignore")
    path, tried, strays = folder / "case", set(), []
    # Most damage leaves the computation as it was.
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    gc.freeze()
    for seed in folder.glob("*.seed"):
        attempt(seed, tried)  # a sound file must run, or refusing everything would pass
    watch_paths(folder, strays)
    print(json.dumps(["ready", ""]), flush=True)
    for number in range(start, stop):
        path.unlink(missing_ok=True)  # the last one may still be mapped
        path.write_bytes(damaged_file(reader, folder, number))
        # Neither signal has a handler, so either ends the process, even inside XLA.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(STALLED_SECONDS)
        result = outcome(path, tried)
        print(json.dumps(("fault", f"opened {strays[0]!a}") if strays else result), flush=True)
        strays.clear()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
