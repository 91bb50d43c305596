"""From a conversation to tokens, labels and patches."""
