"""What happens inside a worker. `life` has the order of events."""
