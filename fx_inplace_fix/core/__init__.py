"""An import path that stored models name."""
