"""Write a model as an .exjax file, perhaps quantized, or as StableHLO."""

import argparse
from pathlib import Path

import exjax
from exjax._support.atomic import replacing
from exjax._support.progress import waiting
from exjax.cli import arrays, common
from exjax_ir.errors import InputError

_FORMATS = {".exjax": "exjax", ".stablehlo": "stablehlo", ".mlir": "mlir"}
# A path that ends so is a file's, even if there is none. Any other may be a name on the hub, which can have dots.
_FILES = (".pt2", ".pte", ".ptd", ".exjax", ".pt", ".pth", ".bin", ".onnx", ".gguf", ".safetensors")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser, ", or the name or folder of a Hugging Face model that generates")
    parser.add_argument(
        "-o", "--output", type=Path, help="an .exjax file; .stablehlo for jax.export; .mlir for its text"
    )
    parser.add_argument("--quantize", metavar="SCHEME", help="int8, int8-dynamic, int8-weights or int4-weights")
    parser.add_argument(
        "--calibration",
        type=Path,
        nargs="+",
        metavar="NPZ",
        help="inputs for int8: each file holds one call, or many, stacked",
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="MODULE", help="modules to leave in float")
    parser.add_argument(
        "--max-length", type=int, metavar="N", help="tokens of a prompt and its answer, for a Hugging Face model: 2048"
    )


def read(args: argparse.Namespace) -> exjax.Program:
    path = args.model
    could_be_name = not path.exists() and path.suffix not in _FILES and not path.is_absolute() and len(path.parts) <= 2
    if not (path.is_dir() or could_be_name):
        if args.max_length is not None:
            raise InputError("--max-length goes with the name or folder of a Hugging Face model")
        return common.load(args)
    if args.method or args.data:
        raise InputError("--method and --data go with a file")
    with waiting("Exporting"):
        return exjax.from_transformers(path.as_posix(), *[args.max_length] * (args.max_length is not None))


def main(args: argparse.Namespace) -> None:
    output = args.output
    if output is None or output.suffix not in _FORMATS:
        raise InputError(f"name the file to write with -o; it must end in {', '.join(_FORMATS)}")
    if (args.calibration or args.skip) and not args.quantize:
        raise InputError("--calibration and --skip go with --quantize")
    program = read(args)
    if args.quantize:
        calls = args.calibration and [call for path in args.calibration for call in arrays.read_calls(program, path)]
        program = exjax.quantize(program, calls, scheme=args.quantize, skip=args.skip)
    with waiting("Writing"):
        if output.suffix == ".exjax":
            exjax.save(program, output)
        else:
            exported = exjax.to_stablehlo(program)
            with replacing(output) as file:
                file.write(exported.mlir_module().encode() if output.suffix == ".mlir" else exported.serialize())
    print(f"Wrote {output}, {output.stat().st_size / 1e6:,.2f} MB")
