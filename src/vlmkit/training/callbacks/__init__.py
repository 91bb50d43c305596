"""Lightning callbacks, one file for each concern."""
