"""A file's times tell of a change only if its file system's clock has ticked since the last one."""

import time

from exjax._support.mapped import MappedFile


def wait_for_a_tick(path):
    """A tick takes a few milliseconds on most file systems, and two seconds on some."""
    with MappedFile.open(path) as file:
        for _ in range(300):
            if file.identity() is not None:
                return
            time.sleep(0.01)
