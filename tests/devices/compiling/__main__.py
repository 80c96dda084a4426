"""Compile programs for an H100 and lower them for a TPU, with neither at hand. See docs/conformance.md."""

import argparse
import re
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import jax
from tqdm import tqdm

from tests.devices import faults
from tests.devices.absent import H100, TPU, h100s
from tests.devices.compiling import decoding, models, operators, training

PARTS = {"operators": operators, "models": models, "training": training, "decoding": decoding}
ACCELERATORS = {"h100": H100, "tpu": TPU}
CASES_BETWEEN_CLEARING_CACHES = 100
_LINE = "{:34} {:>9} {:>7} {:>5} {:>5} {:>9}  {:6} {:6}"


@dataclass
class Row:
    """A line of the table. The counts are for the H100, and `temporaries` are the most bytes of any function."""

    name: str
    functions: int = 0
    kernels: int = 0
    attention: int = 0
    loops: int = 0
    temporaries: int = 0
    failed: dict = field(default_factory=dict)  # how many cases, for each accelerator that was tried

    def count(self, compiled):
        launches = faults.launches(compiled)
        self.functions += 1
        self.kernels += len(launches)
        self.attention += sum("fmha" in name for name in launches)
        self.loops += sum(name in ("while", "conditional") for name in launches)
        self.temporaries = max(self.temporaries, compiled.memory_analysis().temp_size_in_bytes)

    def __str__(self):
        counts = self.functions, self.kernels, self.attention, self.loops, f"{self.temporaries / 1e6:,.1f}"
        verdicts = ({None: "", 0: "ok"}.get(self.failed.get(each), "FAILED") for each in ACCELERATORS.values())
        return _LINE.format(self.name, *(counts if self.functions else [""] * len(counts)), *verdicts).rstrip()


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.devices.compiling", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("-k", dest="pattern", default="", help="only the cases in whose names this regex is found")
    parser.add_argument("--only", choices=ACCELERATORS, help="only for this accelerator")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write each function's text there")
    parser.add_argument("--verbose", "-v", action="store_true", help="print tracebacks")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(PARTS)}")
    cases = [(part, case) for part in options.parts or PARTS for case in PARTS[part].cases()]
    options.cases = [(part, case) for part, case in cases if re.search(options.pattern, case.name)]
    if not options.cases:
        parser.error(f"no case's name has {options.pattern!r}")
    return options


def faults_of(case, accelerator, row, keep=None, verbose=False):
    try:
        functions = case.functions(accelerator)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        return [f"it does not compile: {' '.join(str(error).split())[:400] or repr(error)}"]
    for index, built in enumerate(functions):
        if built.compiled:
            row.count(built.compiled)
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            stem = "-".join([*case.name.split(), accelerator.name, str(index)])
            (keep / f"{stem}.mlir").write_text(built.text)
            if built.compiled:
                (keep / f"{stem}.hlo").write_text(built.compiled.as_text())
    return [fault for built in functions for fault in case.faults(accelerator, built)]


def main(options):
    accelerators = [ACCELERATORS[options.only]] if options.only else ACCELERATORS.values()
    start, rows = time.monotonic(), {}
    for number, (part, case) in enumerate(progress := tqdm(options.cases, disable=None, leave=False), 1):
        progress.set_description(f"{part} {case.name}")  # which stays if XLA ends the process
        name = part if part == "operators" else f"{part} {case.name}"
        row = rows.setdefault(name, Row(name))
        for accelerator in accelerators:
            found = faults_of(case, accelerator, row, options.keep, options.verbose)
            row.failed[accelerator] = row.failed.get(accelerator, 0) + bool(found)
            for fault in dict.fromkeys(found):
                progress.write(f"{accelerator.name}: {part} {case.name}: {fault}")
        if number % CASES_BETWEEN_CLEARING_CACHES == 0:
            jax.clear_caches()
    heading = _LINE.format("", "Functions", "Kernels", "cuDNN", "Loops", "Temp. MB", "H100", "TPU")
    print(heading.rstrip(), *rows.values(), sep="\n")
    failures = sum(count for row in rows.values() for count in row.failed.values())
    seconds = time.monotonic() - start
    print(f"{failures} of {len(options.cases) * len(accelerators)} fail, in {seconds:.0f} s. Nothing was run.")
    return failures > 0


if __name__ == "__main__":
    options = parse_arguments(sys.argv[1:])
    warnings.filterwarnings("ignore", "the model was exported in training mode")
    jax.config.update("jax_num_cpu_devices", training.DEVICES)
    if options.only != "tpu":
        h100s()
    sys.exit(main(options))
