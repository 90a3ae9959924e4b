"""Conversion between text and token ids: vocabularies, chat prompts and replies."""
