"""The converted model: runs a rewritten graph where one holds, and the guard elsewhere."""
