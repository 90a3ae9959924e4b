"""A generator on disk. docs/editing.md has the format."""
