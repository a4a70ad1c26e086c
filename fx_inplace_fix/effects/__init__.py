"""What a call saves for backward, writes and aliases, as measured from PyTorch."""
