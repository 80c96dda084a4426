"""Timing the candidates for a program on the device at hand."""
