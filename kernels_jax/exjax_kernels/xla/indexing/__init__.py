"""Ops that pick, place or order elements."""
