"""Holds the visible sequences, and takes the step that gives each its next token."""
