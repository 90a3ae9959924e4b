"""Reads a model's files into data: its architecture, its weights and its vocabulary."""
