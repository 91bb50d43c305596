"""Arithmetic: memory, FLOPs and the search for a layout."""
