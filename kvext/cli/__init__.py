"""The `kvext` command."""
