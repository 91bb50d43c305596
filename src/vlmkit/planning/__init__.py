"""Everything that can be settled before a process starts. Imports no torch."""
