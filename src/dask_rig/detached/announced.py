"""`dask-rig run` in a job, as a run that the commands can find."""

import contextlib
from collections.abc import Iterator, Sequence

from dask_rig.detached import control, endings
from dask_rig.detached.lifetime import Lifetime
from dask_rig.errors import RigError
from dask_rig.runs.environment import this_job
from dask_rig.runs.presence import announce


@contextlib.contextmanager
def as_a_run(lifetime: Lifetime, command: Sequence[str]) -> Iterator[None]:
    """The block must end with `sys.exit`, and the script's status."""
    scheduler, job_id = this_job()
    presence = announce(None, job_id, command=list(command), scheduler=scheduler)
    if presence is None:
        yield
        return
    lifetime.presence, run = presence, presence.run
    try:
        yield
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else None
        with contextlib.suppress(OSError, RigError):
            if lifetime.signal is not None:
                if cause := lifetime.record_cause():
                    control.conclude_after(run, presence.attempt, cause)
                else:
                    run.conclude("cancelled", f"it was stopped by {lifetime.signal.name}")
            elif not isinstance(status, int):
                run.conclude("failed", str(error) or type(error).__name__)
            elif status:
                run.conclude("failed", endings.failure_of(status, ""), exit_status=status)
            else:
                run.conclude("finished", exit_status=0)
        raise
    finally:
        presence.remove_keys()
        run.remove_keys()
