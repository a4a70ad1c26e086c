"""Reads what a trace cannot show: the other paths of a function, and its other callers."""
