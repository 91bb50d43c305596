"""Start a job's ranks and relay what they say. Imports no torch at load."""
