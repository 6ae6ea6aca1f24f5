"""For each kind of collection: how a step joins its graph, and how a result is made to fit."""
