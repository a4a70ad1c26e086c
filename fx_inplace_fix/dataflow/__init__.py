"""Finds the hazards of a trace, from which tensors share memory and when they are used."""
