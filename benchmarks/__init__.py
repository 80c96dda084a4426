"""The benchmarks. Importing this package turns off the peers' telemetry, here and in the processes that it starts."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# `import openvino` sends an event through this package, and uses a stub that does nothing if it cannot be imported.
sys.modules["openvino_telemetry"] = None
