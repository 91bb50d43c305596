"""Readers of a `text_config`, each of which gives a `specs.decoder.Decoder`."""
