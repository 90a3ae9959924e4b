"""The one decoder, the layers that it runs, and the model families, which are data."""
