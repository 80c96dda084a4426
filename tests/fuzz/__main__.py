"""The long run. Cases are numbered, and a number always gives the same damage. Files at fault are kept."""

import argparse
import collections
import sys

from tests.fuzz.supervisor import ROOT, fuzz
from tests.fuzz.worker import damaged_file

READERS = ("pt2", "pte", "xnnpack", "exjax")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=READERS)
    parser.add_argument("--start", type=int, default=0, help="the first case's number")
    parser.add_argument("--count", type=int, default=20_000, help="damaged files for each reader")
    parser.add_argument("--keep-seeds", action="store_true", help="damage the sound files of the last run")
    options = parser.parse_args()
    faults = 0
    for reader in options.readers:
        folder = ROOT / ".cache" / "fuzz" / reader
        if not options.keep_seeds:
            from tests.fuzz.seeds import write_seeds

            write_seeds(reader, folder)
        counts = collections.Counter()
        for number, outcome, detail in fuzz(reader, folder, options.start, options.start + options.count):
            counts[outcome] += 1
            if outcome == "fault":
                (path := folder / f"fault-{number}").write_bytes(damaged_file(reader, folder, number))
                print(f"{path.relative_to(ROOT)}: {detail}", flush=True)
            if counts.total() % 2500 == 0 or counts.total() == options.count:
                print(f"{reader}: {counts.total()} files, {dict(sorted(counts.items()))}", flush=True)
        faults += counts["fault"]
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
