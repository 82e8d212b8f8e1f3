"""Eleven functions to write yourself, and their checker. See docs/tutorial/exercises.md."""
