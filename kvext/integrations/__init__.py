"""Brings kvext to other code: a user's own torch model, transformers and Ray."""
