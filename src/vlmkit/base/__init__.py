"""Errors and small helpers, which know nothing of the rest."""
