"""The ExecuTorch backend. `python -m tests.backend.suite` runs ExecuTorch's operator suite against it."""
