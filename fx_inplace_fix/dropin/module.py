"""Stored models of format 1 name `blank` by this path."""

from ..wrappers.module import blank

__all__ = ["blank"]
