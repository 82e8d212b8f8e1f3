"""The same numbers with less work. docs/reference/speed.md explains each trick."""
