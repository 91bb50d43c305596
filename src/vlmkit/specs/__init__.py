"""Descriptions of layers. Nothing here imports torch."""
