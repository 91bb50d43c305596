"""What `vlmkit data` does: check, show and prepare."""
