"""`map_tiles`: a step whose partitions are the overlapping tiles of an array, one to each."""
