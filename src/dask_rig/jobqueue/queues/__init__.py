"""One file per batch system: its GPU directive, its walltime, and its status command."""
