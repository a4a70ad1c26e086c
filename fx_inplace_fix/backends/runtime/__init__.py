"""Works on running code: the guard repairs, and the observer names the lines."""
