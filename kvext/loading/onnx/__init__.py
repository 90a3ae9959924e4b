"""Reads the folders that onnxruntime-genai exports.

The graph is only recognised. Its weights then run on kvext's own decoder.
"""
