"""The same numbers with less work. docs/speed.md explains each trick."""
