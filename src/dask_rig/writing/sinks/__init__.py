"""For each kind of collection, how a partition is stored."""
