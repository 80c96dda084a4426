"""Passes: functions from `Program` to `Program`, one to a file."""
