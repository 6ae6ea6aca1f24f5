"""What happens inside a worker. `runner` has the order of events."""
