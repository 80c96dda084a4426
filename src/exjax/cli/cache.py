"""Show or clear the cache of compiled models."""

import argparse
import time
from collections import defaultdict
from pathlib import Path

from exjax._support.store import CODE, LIMIT_VARIABLE, NOTE, PROGRAM, Store, cache_directory, size_limit
from exjax.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    parser.add_argument("--folder", type=Path, help="one that was given as cache=; by default $EXJAX_CACHE_DIR")


def main(args: argparse.Namespace) -> None:
    store = Store(cache_directory(args.folder))
    files = store.files()
    total = _megabytes(sum(status.st_size for status in files.values()))
    if args.action == "clear":
        store.clear()
        common.print_table(f"Cleared {store.root}", [("freed", total)])
        return
    entries = defaultdict(list)
    for path in files:
        if path.suffix != NOTE:
            entries[path.stem.partition("-")[0]].append(path)
    rows = [
        (
            _label(store, key),
            _megabytes(sum(files[path].st_size for path in paths)),
            f"shapes compiled: {sum(path.suffix == CODE for path in paths)}",
            time.strftime("used %Y-%m-%d %H:%M", time.localtime(files[paths[0]].st_atime)),
        )
        for key, paths in entries.items()
    ]
    common.print_table(
        f"{store.root} holds {total}, of the {size_limit() / 1e9:g} GB that {LIMIT_VARIABLE} allows", rows
    )


def _label(store: Store, key: str) -> str:
    record = store.read(key + PROGRAM, trusted=True)
    return record.header.get("label", "") if record and isinstance(record.header, dict) else "(removed or damaged)"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
