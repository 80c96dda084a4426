"""Where results that are worth keeping between runs go."""

import os
from pathlib import Path


def cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("EXJAX_CACHE_DIR") or user_cache / "exjax")
