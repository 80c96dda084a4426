"""Write a model as an .exjax file, perhaps quantized, or as StableHLO."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import exjax
from exjax._support.atomic import check_writable, replacing
from exjax._support.progress import waiting
from exjax.cli import arrays, common
from exjax.frontends.transformers.loading import is_gguf
from exjax_ir.errors import InputError

_FORMATS = {".exjax": "exjax", ".stablehlo": "stablehlo", ".mlir": "mlir"}
# A path that ends so is a file's, even if there is none. Any other may be a name on the hub, which can have dots.
_FILES = (".pt2", ".pte", ".ptd", ".exjax", ".pt", ".pth", ".bin", ".onnx", ".gguf", ".safetensors")
_PARTS = (".safetensors", ".bin", ".json")
# The arguments of `from_transformers`.
_OPTIONS = {"max_length": "--max-length", "dtype": "--dtype", "tokenizer": "--tokenizer", "generate": "--no-generate"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser, ", a .gguf file, or the name or folder of a Hugging Face model")
    parser.add_argument(
        "-o", "--output", type=Path, help="an .exjax file; .stablehlo for jax.export; .mlir for its text"
    )
    parser.add_argument("--quantize", metavar="SCHEME", help="int8, int8-dynamic, int8-weights or int4-weights")
    parser.add_argument(
        "--calibration",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="samples, which int8 needs and int4-weights gains by: .npz files of one call or many, stacked; "
        "or texts, for a generator",
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODULE", help="modules to leave in float")
    parser.add_argument(
        "--max-length", type=int, metavar="N", help="tokens of a prompt and its answer, for a Hugging Face model: 2048"
    )
    parser.add_argument(
        "--dtype", metavar="TYPE", help="to compute in, for a Hugging Face model: float32 (default), bfloat16, float16"
    )
    parser.add_argument("--tokenizer", metavar="NAME", help="a name or folder, in the place of the model's own")
    parser.add_argument(
        "--no-generate",
        dest="generate",
        action="store_false",
        default=None,
        help="take a Hugging Face model's plain forward, even if it generates",
    )


def read(args: argparse.Namespace) -> exjax.Program:
    path = args.model
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    could_be_name = path.suffix not in _FILES and not path.is_absolute() and len(path.parts) <= 2
    if not (os.path.isdir(path) or (could_be_name and not os.path.exists(path)) or is_gguf(path)):
        if path.suffix in _PARTS and os.path.isfile(path.with_name("config.json")):
            raise InputError(f"{path} is only a part of a checkpoint; give its folder, {path.parent}")
        for name in options:
            raise InputError(f"{_OPTIONS[name]} goes with the name or folder of a Hugging Face model, or a .gguf file")
        return common.load(args)
    if args.method or args.data:
        raise InputError("--method and --data go with a .pte or .exjax file")
    if {"max_length", "generate"} <= options.keys():
        raise InputError("--max-length does not go with --no-generate: a plain forward takes any length")
    return exjax.from_transformers(path.as_posix(), **options)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """`kill`, or closing the terminal, would end the process with no chance to remove its partial file."""
    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(number) is signal.SIG_DFL:
                with suppress(ValueError):  # outside the main thread
                    signal.signal(number, lambda number, _: sys.exit(128 + number))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def main(args: argparse.Namespace) -> None:
    output = args.output
    if output is None or output.suffix not in _FORMATS:
        raise InputError(f"name the file to write with -o; it must end in {', '.join(_FORMATS)}")
    if not os.path.isdir(output.parent):
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    check_writable(output)
    if (args.calibration or args.skip) and not args.quantize:
        raise InputError("--calibration and --skip go with --quantize")
    program = read(args)
    if args.quantize:
        calls = args.calibration and [call for path in args.calibration for call in arrays.read_calls(program, path)]
        program = exjax.quantize(program, calls, scheme=args.quantize, skip=args.skip)
    with waiting("Writing"), _exiting_on_signals():
        if output.suffix == ".exjax":
            exjax.save(program, output)
        else:
            exported = exjax.to_stablehlo(program)
            with replacing(output) as file:
                file.write(exported.mlir_module().encode() if output.suffix == ".mlir" else exported.serialize())
    print(f"Wrote {output}, {output.stat().st_size / 1e6:,.2f} MB")
