"""A model on its ranks, with no Lightning: build, load, step and optimize."""
