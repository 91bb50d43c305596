"""Llama 4 Omni: Scout, Maverick and shapes of our own."""
