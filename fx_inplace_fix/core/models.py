"""Stored models of format 1 name `FunctionModel` by this path."""

from ..capture.models import FunctionModel

__all__ = ["FunctionModel"]
