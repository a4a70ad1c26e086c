"""Broken models and training loops, each with a twin that was fixed by hand. Nothing is downloaded.

`# saved` marks the line that saves a tensor, and `# written` the line that overwrites it.
"""
