"""Measurements of speed and memory. docs/reference/speed.md has the commands and the results."""
