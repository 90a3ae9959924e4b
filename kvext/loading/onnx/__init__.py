"""Reads onnxruntime-genai's exported folders. Their graph is recognised, and its weights run on
our own decoder."""
