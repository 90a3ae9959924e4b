"""Reads onnxruntime-genai's exported folders. Their graph is recognised and never executed."""
