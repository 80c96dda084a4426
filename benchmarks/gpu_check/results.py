"""What a part has found so far. Each result is a line of a file, written at once, so a run may be cut off anywhere."""

import json
from dataclasses import dataclass
from pathlib import Path

PASSED, SKIPPED, FAILED, NOT_REACHED = "passed", "skipped", "failed", "not reached"


@dataclass(frozen=True)
class Results:
    path: Path

    def add(self, name, status, **details):
        """It takes the place of an earlier result of that name."""
        with self.path.open("a") as file:
            print(json.dumps({"name": name, "status": status, **details}), file=file)

    def read(self):
        """By name. A last line without its end was cut off."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return {result["name"]: result for result in map(json.loads, lines)}

    def having(self, *statuses):
        return {name: result for name, result in self.read().items() if result["status"] in statuses}

    def keep(self, results):
        self.path.write_text("".join(json.dumps(result) + "\n" for result in results.values()))
