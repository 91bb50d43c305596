"""The typed schema and its composition. Imports no torch."""
