"""What one scaling decision costs, as the number of jobs grows.

The real fleet and scheduler_view run against an imagined queue and scheduler, which answer at once.
"""

import asyncio
import gc
import statistics
import sys
import time
from types import SimpleNamespace

from dask_rig.launch.reports import REPORTS_KEY
from dask_rig.scaling.backend import Backend
from dask_rig.scaling.fleet import Fleet
from dask_rig.scaling.policy import GroupSize, ScalingTarget, Timing
from dask_rig.scaling.scheduler_view import SchedulerView

WORKERS_PER_JOB, REPEAT = 4, 21


class ImaginedQueue(Backend):
    walltime = 3600

    def __init__(self):
        super().__init__()
        self.workers, self.reports = {}, {}

    async def start(self, name, is_wanted):
        self.accepted[name] = name
        for n in range(WORKERS_PER_JOB):
            self.workers[f"tcp://{name}:{n}"] = {"name": f"{name}-{n}"}
        self.reports[name] = {"workers": WORKERS_PER_JOB, "cores": 4, "memory": 1, "age": 0}

    async def stop(self, names):
        for name in names:
            for n in range(WORKERS_PER_JOB):
                del self.workers[f"tcp://{name}:{n}"]

    async def survey(self, names):
        return {}

    async def explain(self, name):
        return ""

    def label(self, name):
        return name


class ImaginedScheduler(SchedulerView):
    def __init__(self, queue):
        super().__init__(SimpleNamespace(scheduler_info={"workers": queue.workers}))
        self._queue = queue

    async def ask(self, operation, **arguments):
        if operation == "workers_to_close":
            return list(self._queue.workers)
        topic, *name = arguments["keys"]
        if topic != REPORTS_KEY:
            return arguments.get("default")
        if operation == "set_metadata":
            return self._queue.reports.pop(*name)
        return dict(self._queue.reports)

    async def hand_over(self, addresses, timeout, patience, may_hold):
        return None


async def measure(jobs, repeat=REPEAT):
    queue = ImaginedQueue()
    fleet = Fleet(
        queue, ImaginedScheduler(queue), Timing(join=60, retire=60), GroupSize(4, 4, 1), print
    )

    async def timed(wanted):
        fleet.target = ScalingTarget(groups=wanted)
        gc.collect()
        started = time.process_time()
        await fleet.step()
        spent = time.process_time() - started
        while len(fleet.groups) != wanted or not fleet.is_complete:
            await asyncio.sleep(0)
            await fleet.step()
        return spent

    await timed(jobs)
    runs = [[await timed(n) for n in (jobs, jobs // 2, jobs)] for _ in range(repeat)]
    await fleet.close()
    return [statistics.median(kind) for kind in zip(*runs, strict=True)]


if __name__ == "__main__":
    print(f"\nOne decision, with {WORKERS_PER_JOB} workers to a job")
    for jobs in (4,) if "--tiny" in sys.argv else (125, 250, 500, 1000, 2000):
        cells = (
            f"{kind} {spent * 1e3:6.2f} ms ({spent / jobs * 1e6:4.1f} us a job)"
            for kind, spent in zip(
                ("steady", "halve", "double"), asyncio.run(measure(jobs)), strict=True
            )
        )
        print(f"  {jobs:5} jobs   {'   '.join(cells)}", flush=True)
