"""A scheduler preload, with which Dask's Kubernetes operator scales by whole pods.

The operator takes each worker for a pod: it asks which to retire, and deletes the Deployments of
those names. So its three questions are answered here in pods. See docs/stock-launchers.md.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import dask.config
from distributed import Scheduler
from tornado import web

from dask_rig import extension
from dask_rig._upstream import patches
from dask_rig.deploy.scheduler import extend
from dask_rig.launch.drain import hand_over
from dask_rig.launch.losses import EVENT_TOPIC

logger = logging.getLogger("dask_rig")

# The operator's name for a Deployment, and then ours for one of its workers.
_WORKER_NAME = re.compile(r"(.+-worker-[0-9a-f]{10})(-\d+)?")
# The operator's HTTP request is given up after five minutes.
_RETIRE_SECONDS, _TASK_SECONDS = 240.0, 10.0
_HTTP_API = "distributed.http.scheduler.api"


def dask_setup(dask_scheduler: Scheduler) -> None:
    """It also does all that `dask_rig.monitor` does."""
    extend(dask_scheduler)
    extension.install(dask_scheduler, _Pods)


class _Pods(extension.Part):
    name = "dask-rig-pods"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._usual = dict(scheduler.handlers)
        patches.apply(
            patches.KUBERNETES_PODS,
            scheduler.handlers,
            workers_to_close=lambda _: self._workers_to_close,
            retire_workers=lambda _: self._retire_workers,
            adaptive_target=lambda _: self._adaptive_target,
        )
        # Where it is switched on, the operator asks there first.
        if _HTTP_API in dask.config.get("distributed.scheduler.http.routes"):
            routes = [("/api/v1/retire_workers", _Retire), ("/api/v1/adaptive_target", _Target)]
            with_pods = [(*route, {"pods": self}) for route in routes]
            scheduler.http_application.add_handlers(".*$", with_pods)

    def _workers_to_close(self, **asked: Any) -> Any:
        if asked.keys() == {"n", "attribute"} and asked["attribute"] == "name":
            return self.idlest(asked["n"])
        return self._usual["workers_to_close"](**asked)

    async def _retire_workers(self, **asked: Any) -> Any:
        if asked.keys() == {"names"} and set(asked["names"] or [None]) <= self.members().keys():
            return await self.retire(asked["names"])
        return await self._usual["retire_workers"](**asked)

    def _adaptive_target(self, **asked: Any) -> int:
        # Dask's own adaptive clusters always give a duration.
        return int(self.scheduler.adaptive_target(**asked)) if asked else self.wanted()

    def members(self) -> dict[str, list[str]]:
        """Each pod's workers, by address."""
        found = defaultdict(list)
        for address, worker in self.scheduler.workers.items():
            if named := _WORKER_NAME.fullmatch(str(worker.name)):
                found[named[1]].append(address)
        return dict(found)

    def idlest(self, count: int) -> list[str]:
        """Last come those that Dask would not scale away, such as a gang's."""
        workers, members = self.scheduler.workers, self.members()
        free = set(self.scheduler.workers_to_close(target=0))

        def cost(pod: str) -> tuple[bool, bool, int]:
            own = [workers[address] for address in members[pod]]
            is_busy = any(worker.processing for worker in own)
            return not free.issuperset(members[pod]), is_busy, sum(w.nbytes for w in own)

        return sorted(members, key=cost)[: max(0, count)]

    async def retire(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        scheduler, members = self.scheduler, self.members()
        addresses = [address for name in names for address in members[name]]
        where = scheduler.address, scheduler.connection_args
        if trouble := await hand_over(addresses, *where, _RETIRE_SECONDS, _TASK_SECONDS):
            text = f"results held only by {', '.join(names)} may be lost: {trouble}"
            logger.warning("%s", text)
            scheduler.log_event(EVENT_TOPIC, {"action": "drain-incomplete", "message": text})
        return {members[name][0]: {"name": name} for name in names}

    def wanted(self) -> int:
        sizes = [len(own) for own in self.members().values()] or [1]
        return math.ceil(self.scheduler.adaptive_target() / max(sizes))


class _Handler(web.RequestHandler):
    def initialize(self, pods: _Pods) -> None:
        self.pods = pods


class _Retire(_Handler):
    async def post(self) -> None:
        asked = json.loads(self.request.body)
        if count := asked.get("n"):
            self.write(await self.pods.retire(self.pods.idlest(count)))
        else:
            retired = await self.pods.scheduler.retire_workers(asked.get("workers", []))
            self.write(json.loads(json.dumps(retired, default=str)))


class _Target(_Handler):
    def get(self) -> None:
        self.write({"workers": self.pods.wanted()})
