"""Turns a model into a trace, symbolically or by recording a real run."""
