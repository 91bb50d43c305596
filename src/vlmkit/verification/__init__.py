"""Show that a layout and a backend give the numbers of one rank and of transformers."""
