"""Moved to vlmkit.engine.summary."""

from vlmkit.engine.summary import model_lines

__all__ = ["model_lines"]
