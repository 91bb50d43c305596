"""Reader, then conversation, then encoded sample, then packed batch."""
