"""A run is a folder that every node sees, through which a cluster is found by name."""
