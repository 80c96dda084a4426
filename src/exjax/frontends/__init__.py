"""Readers that turn a file or a live module into a `Program`."""
