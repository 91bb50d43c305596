"""Generation and its cache."""
