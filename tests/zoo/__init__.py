"""Whole architectures in tiny random configurations. See docs/conformance.md."""
