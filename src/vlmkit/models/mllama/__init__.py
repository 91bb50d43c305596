"""Llama 3.2 Vision, which transformers calls mllama."""
