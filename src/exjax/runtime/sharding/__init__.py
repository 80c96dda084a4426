"""Running on a mesh of devices."""
