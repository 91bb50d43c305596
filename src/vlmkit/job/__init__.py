"""A checked config with all that follows from it."""
