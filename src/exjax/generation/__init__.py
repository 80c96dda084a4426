"""Generating text with a program from `from_transformers`."""
