"""Checks exjax against PyTorch's own operator tests. See docs/conformance.md."""
