"""The base of placeholders for a device value whose bytes are elsewhere."""

from typing import Any


class Placeholder:
    __slots__ = ()

    def packed_form(self) -> Any:
        """The value as a Packed, or None if there is none. It does not touch the GPU if it can."""
        raise NotImplementedError
