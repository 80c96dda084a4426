"""A model's chat template, which comes from a file and is not trusted.

Jinja's sandbox bounds neither time nor memory, and one call such as `"a".center(10**10)` or `9 ** 9 ** 9` cannot be
interrupted. So a template is compiled and rendered in a process of its own, where the system enforces the limits.
"""

import contextlib
import importlib.util
import marshal
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from exjax.generation.chat import MOST_CHARACTERS
from exjax_ir.errors import ExecutionError, FormatError, InputError, UnsupportedError

MOST_BYTES = 256 * 2**20
# Of CPU time. A long chat gets more, since some real templates look at every pair of messages.
SECONDS, SECONDS_PER_MESSAGE, MOST_SECONDS = 2.0, 0.005, 30.0
# Jinja's folders come after the standard library, and the caller's are left out: a module there could hide either.
_START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


class Template:
    """Its process starts with the first chat, serves one at a time, and ends when this is collected."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._idle: _Process | None = None
        self._lock = threading.Lock()

    def render(self, variables: dict[str, Any]) -> str:
        """`variables` are plain data, with the chat as `messages`."""
        seconds = min(SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"]), MOST_SECONDS)
        with self._lock:
            is_reused = self._idle is not None
            outcome, text = self._ask(variables, seconds)
            if outcome == "ended" and is_reused:  # something else may have killed it while it waited
                outcome, text = self._ask(variables, seconds)
        if outcome == "text":
            return text
        if outcome == "damaged":
            raise FormatError(f"the program's chat template is damaged: {text}")
        reasons = {
            "failed": text,
            "ended": f"its process, which has {MOST_BYTES // 2**20} MiB of memory, ended with the status {text}",
            "time": f"it passes the limit of {seconds:.2g} s of CPU time",
            "memory": f"it passes the limit of {MOST_BYTES // 2**20} MiB of memory",
            "output": f"its text passes the limit of {MOST_CHARACTERS:,} characters",
        }
        raise InputError(f"the model's chat template fails on these messages: {reasons[outcome]}")

    def _ask(self, variables: dict[str, Any], seconds: float) -> tuple[str, str]:
        # It is set aside while it works, so that after an interrupt its reply is not taken for the next chat's.
        process, self._idle = self._idle, None
        if process is None or process.has_ended():
            process = _Process(self._source)
        try:
            reply = process.ask(variables, seconds)
        except BaseException:
            process.end()
            raise
        self._idle = process
        return reply


class _Process:
    """This end of the pipes to `template_process.py`."""

    def __init__(self, source: str) -> None:
        folders = [_folder_of("jinja2"), _folder_of("markupsafe")]
        script = Path(__file__).with_name("template_process.py")
        try:
            self._child: Any = subprocess.Popen(
                [sys.executable or "", "-S", "-P", "-c", _START, script, *folders],
                env={**os.environ, "PYTHONPATH": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of the reach of a terminal's Ctrl-C
            )
        except OSError as error:
            raise ExecutionError(f"cannot start a process for the model's chat template: {error}") from error
        self.end = weakref.finalize(self, _end, self._child)
        self._unsent = marshal.dumps((source, MOST_BYTES, MOST_CHARACTERS))

    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def ask(self, variables: dict[str, Any], seconds: float) -> tuple[str, str]:
        """The outcome and its text."""
        request, self._unsent = self._unsent + marshal.dumps((variables, seconds)), b""
        try:
            self._child.stdin.write(request)
            self._child.stdin.flush()
            return marshal.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            status = self._child.wait()
        if sys.platform != "win32" and status == -signal.SIGPROF:
            return "time", ""
        return "ended", str(status)


def _folder_of(package: str) -> Path:
    """The folder that this process imports it from."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise UnsupportedError(f'a chat needs the package {package}, which the extra "generate" of exjax installs')
    return Path(spec.origin).parent.parent


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:  # which closes the pipes, and waits
        child.kill()
