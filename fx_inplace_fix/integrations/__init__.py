"""The ways in besides the API."""
