"""The neighbours of the in-place error. Each file detects one cause, and repairs it if it can."""
