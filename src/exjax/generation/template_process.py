"""The script of the process that renders a chat template. It imports nothing of exjax, so that it starts at once.

It reads a template and its limits from standard input, and then one chat after another. For each chat it writes an
outcome and a text: "text" and the prompt, "damaged" or "failed" and the reason, or "memory" or "output" and nothing.
"""

import functools
import json
import marshal
import signal
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_REASON = 1000


def main() -> None:
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    source, most_bytes, most_characters = marshal.load(requests)
    _limit_memory(most_bytes)
    while True:  # until the caller's end of the pipe closes, which raises EOFError
        variables, seconds = marshal.load(requests)
        _limit_time(seconds)
        marshal.dump(_render(source, variables, most_characters), replies)
        replies.flush()
        _limit_time(0)  # which stops the timer


def _limit_memory(most_bytes: int) -> None:
    """An allocation that would add more than this to the process raises MemoryError."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a template can overflow the stack
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
        if inherited == resource.RLIM_INFINITY or inherited > in_use + most_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (in_use + most_bytes, hard))


def _limit_time(seconds: float) -> None:
    """The timer counts CPU time. Its signal has no handler, so it ends the process even inside a call of C code."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _render(source: str, variables: Mapping[str, Any], most_characters: int) -> tuple[str, str]:
    template, pieces, length = None, [], 0
    try:
        template = _compile(source)
        for piece in template.generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > most_characters:
                return "output", ""
        return "text", "".join(pieces)
    except MemoryError:
        return "memory", ""
    except Exception as error:
        return "damaged" if template is None else "failed", str(error)[:_LONGEST_REASON]


@functools.cache
def _compile(source: str) -> Template:
    """In a sandbox with what transformers gives its templates."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return sandbox.from_string(source)


class _Generation(Extension):
    """This block marks the assistant's words for training, and shows them as they are."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise ValueError(message)


if __name__ == "__main__":
    main()
