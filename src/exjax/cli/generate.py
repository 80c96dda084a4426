"""Stream a model's answer to a prompt."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import exjax
from exjax._support.progress import waiting
from exjax.cli import arrays, common, convert
from exjax_ir.errors import InputError, printable

# What could drive a terminal: the control characters, but for tab and newline.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, help="an .exjax file from `exjax convert`, a .gguf file, or a Hugging Face name or folder"
    )
    parser.add_argument("prompt", help="text; - to read it; ids, without a tokenizer; for Whisper, a .npy of features")
    parser.add_argument("-n", "--max-new-tokens", type=int, metavar="N", help="by default, as many as the model allows")
    parser.add_argument("--max-length", type=int, metavar="N", help="the most tokens of the prompt and its answer")
    parser.add_argument("--temperature", type=float, help="0 is greedy; by default 0, or 1 with --top-k or --top-p")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, help="repeats a draw")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; can be repeated")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="continue the text, even if the model has a chat template")
    form.add_argument("--system", metavar="TEXT", help="the system message of the chat")
    parser.add_argument("--language", help="what Whisper hears, such as en; by default it is detected")
    parser.add_argument("--task", help="transcribe or translate, for Whisper")
    common.add_compile_arguments(parser, tune=False)
    parser.set_defaults(method=None, data=None, dtype=None, generate=None)


def main(args: argparse.Namespace) -> None:
    from exjax.generation.generator import prompt_kinds

    program = common.load(args) if args.model.suffix == ".exjax" else convert.read(args)
    with waiting("Preparing"):
        generator = exjax.Generator(program, max_length=args.max_length, **common.compile_options(args))
        names = ["max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "language", "task"]
        pieces = generator.stream(
            _prompt(prompt_kinds(generator), args), **{name: getattr(args, name) for name in names}
        )
        piece = next(pieces, None)
    encoding = sys.stdout.encoding or "utf-8"
    while piece is not None:
        text = _CONTROL.sub(lambda found: printable(found[0]), piece) if isinstance(piece, str) else f"{piece} "
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
        piece = next(pieces, None)
    print()


def _prompt(kinds: set[str], args: argparse.Namespace) -> Any:
    from exjax.generation.chat import MOST_CHARACTERS

    if "features" in kinds:
        return arrays.read_one(Path(args.prompt))
    try:
        text = sys.stdin.read(MOST_CHARACTERS + 2).removesuffix("\n") if args.prompt == "-" else args.prompt
    except UnicodeError as error:
        raise InputError(f"the prompt is not valid text: {error}") from error
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"the prompt passes the limit of {MOST_CHARACTERS:,} characters")
    if "text" not in kinds and re.fullmatch(r"[\s,]*(?:\d{1,18}(?:[\s,]+|$))++", text):
        return [int(word) for word in re.findall(r"\d+", text)]
    if text and not args.raw and (args.system or "chat" in kinds):
        return [{"role": "system", "content": args.system}] * bool(args.system) + [{"role": "user", "content": text}]
    return text
