"""Slots -> supervised process trees. docs/architecture.md has the picture."""
