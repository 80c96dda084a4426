"""Ctrl-C at every line that a call reaches."""

import sys

import jax


def interrupt_each_line(call, in_module, check):
    """Repeats `call` until it ends, interrupted each time at a new line, after which `check` runs. Counts the lines."""
    seen = set()

    def interrupt(frame, event, argument):
        if not in_module(frame.f_globals.get("__name__", "")):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return interrupt

    while True:
        sys.settrace(interrupt)
        try:
            with jax.enable_x64(jax.config.jax_enable_x64):  # these interrupts can skip the end of a `with`
                call()
            return len(seen)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        check()
