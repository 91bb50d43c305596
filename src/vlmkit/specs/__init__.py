"""Each kind of layer, described once: its weights, its work, what it keeps and how it splits. Imports no torch."""
