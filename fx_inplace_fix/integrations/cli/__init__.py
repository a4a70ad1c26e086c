"""The `fx-inplace-fix` command."""
