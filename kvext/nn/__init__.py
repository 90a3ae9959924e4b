"""The one decoder, and the reading of checkpoints for it. Model families are data."""
