"""Finds the hazards of a trace, and plans the cheapest right repair for each."""
