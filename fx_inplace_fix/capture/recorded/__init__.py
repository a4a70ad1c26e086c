"""Records what running code saves and writes, with the line of each."""
