"""Which samples go in which row, step and rank."""
