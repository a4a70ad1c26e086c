"""Turns planned repairs into edits of the user's source files."""
