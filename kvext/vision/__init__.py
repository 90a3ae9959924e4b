"""Turns images into the vectors that a language model takes in place of tokens' embeddings."""
