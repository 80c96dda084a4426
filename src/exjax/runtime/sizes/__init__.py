"""Serving inputs of many sizes with the code for a few."""
