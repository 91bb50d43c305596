"""The groups of keys, with their types and defaults."""
