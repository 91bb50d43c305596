"""One reader for each kind of file. Each yields the records of a path, and the problems among them, in order."""
