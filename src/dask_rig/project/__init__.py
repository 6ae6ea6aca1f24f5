"""The user's own modules: finding their source, and getting it to other hosts."""
