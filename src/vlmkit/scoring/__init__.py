"""Scorers, the statistics of their scores, and the sheets in which a run keeps them. Imports no torch."""
