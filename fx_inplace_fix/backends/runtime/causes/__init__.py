"""The neighbours of the in-place error. Each file has one's detection, words and repair."""
