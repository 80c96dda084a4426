"""The graph IR of exjax. It needs the standard library and NumPy only."""
