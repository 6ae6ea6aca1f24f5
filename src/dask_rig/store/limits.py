"""How much each tier may hold."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """In bytes."""

    device: float = math.inf
    host: float = math.inf
    disk: float = math.inf
    pinned: int = 0
    #: Whether device memory is the host's. Then `host` covers both.
    unified: bool = False
    #: How many of the visible GPUs are this worker's own.
    gpus: int = 1
    #: The worker's share of its first GPU, of which `device` is a part.
    share: float = math.inf
