"""What the test suites of cuML, cuGraph and rapids-singlecell import."""

from typing import Any

from distributed import Nanny

_LEAST_SECONDS = 30.0


class IncreasedCloseTimeoutNanny(Nanny):
    """For `worker_class`. Its worker gets at least 30 s to exit, where Dask gives 5 s."""

    async def close(self, timeout: float = _LEAST_SECONDS, reason: str = "nanny-close") -> Any:  # type: ignore[override]
        # dask-rig's clusters always give a timeout, and 0 means to kill at once.
        return await super().close(timeout and max(timeout, _LEAST_SECONDS), reason)
