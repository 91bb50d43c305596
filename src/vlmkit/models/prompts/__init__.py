"""How chats and images become tokens and patches: the task encoders, and `formats.py`, which names them."""
