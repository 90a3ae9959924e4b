"""The calls that differ between Linux, macOS and Windows."""
