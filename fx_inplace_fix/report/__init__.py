"""Shows the findings as text, JSON, CI annotations and HTML."""
