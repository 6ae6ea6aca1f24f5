"""The classes that users start workers with."""
