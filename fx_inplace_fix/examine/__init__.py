"""Looks at a model and leaves no mark on it: the work behind `analyze` and `verify`."""
