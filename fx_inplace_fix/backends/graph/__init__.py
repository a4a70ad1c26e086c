"""Rewrites a traced graph."""
