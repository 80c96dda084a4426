"""Each extra's main job. `make test-extras` runs `check_<extra>.py` in an environment that has only that extra."""
