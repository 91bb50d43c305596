"""The run folder: the one way to open, read and write one."""
