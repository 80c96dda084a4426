"""Showing from a graph that padding its inputs leaves its results as they are.

The proof compares two runs: one on the caller's inputs, and one on the padded inputs. For each tensor it tracks the
real part, in which the two runs agree, and bounds on what the rest holds. Each op needs a rule that carries this on.
"""
