"""kvext inside other people's code: their own torch models, and transformers."""
