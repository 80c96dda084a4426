"""Running a lowered graph: its delegates, compiled by XLA for each shape."""
