"""Passes that bring a graph to the one form that the later ones know."""
