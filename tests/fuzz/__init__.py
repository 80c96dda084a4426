"""Fuzzers for the readers: `python -m tests.fuzz --help`."""
