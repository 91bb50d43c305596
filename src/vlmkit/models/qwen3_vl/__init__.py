"""Holds the import path that docs/python.md gives."""
