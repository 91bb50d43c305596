"""An architecture is a tower, a projector, a decoder and a prompt format. Reading one imports no torch."""
