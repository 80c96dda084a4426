"""ExecuTorch's operator suite against JaxPartitioner, with a tight tolerance, and failing when nothing is delegated.

A run goes on where the last one stopped, and repeats what failed. Once every case has a result, the next starts anew.
"""

import argparse
import functools
import gc
import importlib
import itertools
import json
import pkgutil
import shutil
import sys
import types
import warnings
import zlib
from pathlib import Path
from unittest import mock

import jax
import torch
from executorch.backends.test.suite import operators
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

import exjax
from exjax.executorch import JaxPartitioner
from tests.support import assert_same, leaves_in_order

FOLDER = Path(__file__).parents[2] / ".cache" / "executorch-suite"
TOLERANCE = 1e-4
REQUIRED = 0.97


class Runner:
    """Stands in for the suite's `test_runner` fixture. Lowering is the slow part, so its files are kept."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self, case):
        self.case, self.paths = case, []
        self.failures = []

    def lower_and_run_model(self, model, inputs, generate_random_test_inputs=True, dynamic_shapes=None):
        self.paths.append(path := FOLDER / f"{self.case}.{len(self.paths)}.pte")
        try:
            with torch.no_grad(), torch.random.fork_rng():
                expected = model.eval()(*(x.clone() if torch.is_tensor(x) else x for x in inputs))
                if not path.exists():
                    path.with_suffix(".partial").write_bytes(lower(model, inputs, dynamic_shapes))
                    path.with_suffix(".partial").replace(path)
            results = exjax.compile(exjax.load(path))(*inputs)
            assert_same(leaves_in_order(results), expected, atol=TOLERANCE, rtol=TOLERANCE)
        except Exception as error:
            self.failures.append(
                f"model {len(self.paths)}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
            )


def lower(model, inputs, dynamic_shapes):
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    config = EdgeCompileConfig(_check_ir_validity=False)  # as in the suite's own harness
    lowered = to_edge_transform_and_lower(exported, partitioner=[JaxPartitioner()], compile_config=config)
    buffer = (program := lowered.to_executorch()).buffer
    delegates = program.executorch_program.execution_plan[0].delegates
    assert {delegate.id for delegate in delegates} == {"JaxBackend"}, "nothing was delegated"
    return buffer


@mock.patch("unittest.skip", lambda reason: lambda test: test)
def cases():
    """Those that the suite skips for every backend are run too."""
    found = {}
    for module in pkgutil.iter_modules(operators.__path__):
        for name, test in vars(importlib.import_module(f"{operators.__name__}.{module.name}")).items():
            if name.startswith("test_") and callable(test):
                marks = [mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
                for values in itertools.product(*(values for _, values in marks)):
                    options = {key: value for (key, _), value in zip(marks, values)}
                    found["-".join([module.name, name, *map(str, values)])] = test, options
    return found


def run_case(case, test, options):
    """Why the case fails, or an empty string."""
    torch.manual_seed(zlib.crc32(case.encode()))
    try:
        test(runner := Runner(case), **options)
    except Exception as error:
        return f"the case itself fails: {error!r}"
    return "; ".join(runner.failures) if runner.paths else "it ran no model"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help="keep the results of a finished run too")
    resume = parser.parse_args().resume
    warnings.simplefilter("ignore")
    found, log = cases(), FOLDER / "results.jsonl"
    results = dict(map(json.loads, log.read_text().splitlines())) if log.exists() else {}
    if not resume and results.keys() >= found.keys():
        shutil.rmtree(FOLDER)
        results = {}
    FOLDER.mkdir(parents=True, exist_ok=True)
    # torch repeats this one-time set-up a hundred times in each lowering, which doubles its cost.
    torch._export.utils._materialize_cpp_cia_ops = functools.cache(torch._export.utils._materialize_cpp_cia_ops)
    gc.freeze()  # or every collection walks all of torch
    # In a mixed order, so that a part of the run says something about the whole.
    for number, case in enumerate(sorted(found, key=lambda case: zlib.crc32(case.encode())), 1):
        if results.get(case) != "":
            results[case] = run_case(case, *found[case])
            with log.open("a") as file:
                print(json.dumps([case, results[case]]), file=file)
            print(f"{number}/{len(found)} {case}: {results[case] or 'passed'}", flush=True)
            if number % 50 == 0:
                jax.clear_caches()
    failed = {case: results[case] for case in found if results[case]}
    print(*(f"FAILED {case}: {reason}" for case, reason in sorted(failed.items())), sep="\n")
    print(f"{len(found) - len(failed)} of {len(found)} cases passed")
    return 0 if len(failed) <= (1 - REQUIRED) * len(found) else 1


if __name__ == "__main__":
    sys.exit(main())
