"""onnxruntime-genai's Engine: conversations that take turns, on one scheduler."""
