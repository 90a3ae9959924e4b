"""Owns the visible sequences, and chooses their next tokens."""
