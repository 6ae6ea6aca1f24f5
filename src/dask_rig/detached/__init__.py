"""Runs whose scheduler and script are in a job of their own. See docs/overnight.md."""
