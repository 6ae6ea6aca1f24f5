"""What a launcher tells the scheduler about its own start, for those who cannot see its log."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dask_rig.errors import printable
from dask_rig.options.declarations import Use, names_for
from dask_rig.planning import Slot

#: The scheduler's metadata under this key holds each managed launcher's latest report.
REPORTS_KEY = "dask-rig-launchers"
_CONNECT_SECONDS, _REPORT_SECONDS = 2.0, 5.0


async def report_ready(address: str, security: Any, name: Any, slots: Sequence[Slot]) -> None:
    import psutil
    from distributed import rpc

    report = {
        "workers": len(slots),
        "cores": sum(slot.nthreads for slot in slots),
        "memory": sum(slot.memory_limit or 0 for slot in slots),
        # A job's script execs the launcher, so this is the age of the job.
        "age": time.time() - psutil.Process().create_time(),
    }
    async with rpc(address, connection_args=security.get_connection_args("worker")) as scheduler:
        await scheduler.set_metadata(keys=[REPORTS_KEY, str(name)], value=report)


def report_failure(address: Any, given: Mapping[str, Any], error: BaseException) -> None:
    """If the scheduler can be reached. It blocks, as the process is probably about to exit."""
    reason = printable("\n".join([str(error), *getattr(error, "__notes__", ())]).rstrip())
    sender = threading.Thread(target=_send_failure, args=(address, given, reason), daemon=True)
    sender.start()
    sender.join(_REPORT_SECONDS)


def _send_failure(address: Any, given: Mapping[str, Any], reason: str) -> None:
    # The options may be what is wrong, so only those needed to connect are read.
    with contextlib.suppress(Exception):
        from dask_rig._upstream import distributed as upstream
        from dask_rig.network import addresses, keys
        from dask_rig.options import Options

        needed = names_for(Use.CONNECT)
        options = Options(**{name: given[name] for name in needed if name in given})
        security = keys.security_of(options)
        address = getattr(address, "scheduler_address", address)
        address = addresses.running_scheduler(address, options, security)
        # Whoever has the scheduler sees the error itself, and may be blocking its loop.
        if not upstream.is_scheduler_in_this_process(address):
            arguments = keys.connection_args(security, options)
            asyncio.run(_tell(address, arguments, given.get("name"), reason))


async def _tell(address: str, arguments: dict[str, Any], name: Any, reason: str) -> None:
    from distributed import rpc

    from dask_rig.launch.losses import EVENT_TOPIC

    host = socket.gethostname()
    text = printable(f"the workers of {name or host} did not start: {reason}")
    async with (
        asyncio.timeout(_REPORT_SECONDS),
        rpc(address, timeout=_CONNECT_SECONDS, connection_args=arguments) as scheduler,
    ):
        event = {"action": "launch-failed", "message": text, "host": host}
        await scheduler.log_event(topic=EVENT_TOPIC, msg=event)
        if name is not None and await scheduler.get_metadata(keys=[REPORTS_KEY], default=0) != 0:
            await scheduler.set_metadata(keys=[REPORTS_KEY, str(name)], value={"error": reason})
        else:
            # No cluster class of ours is listening. Clients show this topic as warnings.
            await scheduler.log_event(topic="warn", msg=text)
