"""Tests of the .pte reader, on files that executorch writes."""
