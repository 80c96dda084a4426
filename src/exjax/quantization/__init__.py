"""Quantizing a float program: finding its layers, calibrating them, and rewriting them."""
