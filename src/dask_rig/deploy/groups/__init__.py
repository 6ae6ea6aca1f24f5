"""Workers that come and go in groups: those of one job, one VM or one SSH host."""
