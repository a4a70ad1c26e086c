"""Everything that depends on torch's private names and messages, or on Python's bytecode."""
