"""Carries out repairs: in a graph, in running code, or in the user's source."""
