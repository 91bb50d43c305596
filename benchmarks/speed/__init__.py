"""`make bench`: vlmkit and its peers in turn, on the same work. docs/speed.md has the method and the results."""
