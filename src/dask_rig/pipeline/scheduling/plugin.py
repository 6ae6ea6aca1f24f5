"""The part of the extension that schedules each graph with a step in it, and no other graph."""

import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distributed import Scheduler

from dask_rig import extension
from dask_rig._upstream import patches
from dask_rig._upstream import scheduling as upstream
from dask_rig._upstream.connections import forget_sent_messages
from dask_rig._upstream.scheduler_records import staying
from dask_rig._upstream.scheduling import TaskState
from dask_rig.demand import Demand
from dask_rig.pipeline.missing_resources import MissingResources, warn
from dask_rig.pipeline.placement import REPORT, Report, StepPlacement, halving_warning
from dask_rig.pipeline.scheduling import grouping, traversal
from dask_rig.pipeline.scheduling.backpressure import Backpressure
from dask_rig.pipeline.scheduling.demands import demands_of
from dask_rig.pipeline.scheduling.division import Division
from dask_rig.pipeline.scheduling.loading import Loading
from dask_rig.pipeline.scheduling.permits import Permits
from dask_rig.pipeline.scheduling.pools import Pools
from dask_rig.pipeline.scheduling.runs import Runs
from dask_rig.pipeline.scheduling.slow_calls import SlowCalls
from dask_rig.pipeline.scheduling.small_results import SmallResults
from dask_rig.pipeline.scheduling.state import PipelineTask, Stage
from dask_rig.pipeline.scheduling.status import activities_of
from dask_rig.pipeline.scheduling.throughput import Surroundings
from dask_rig.pipeline.tally import Note, RecentTallies


class Steps(extension.Part):
    name = "dask-rig-steps"
    tick_seconds = 0.5

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        patches.apply(patches.STEP_SCHEDULING)
        self._missing = extension.install(scheduler, MissingResources)
        self._pools = Pools()
        self._division = Division()
        self._small_results = SmallResults(scheduler)
        self._loading = Loading(scheduler)
        self._backpressure = Backpressure(
            scheduler, self._pools, self._loading, self._follow_workers
        )
        self._slow_calls = SlowCalls(scheduler)
        self._permits = weakref.WeakValueDictionary[str, Permits]()
        self._tallies = RecentTallies()
        self._runs = Runs()
        self._names = {address: str(each.name) for address, each in scheduler.workers.items()}
        self._is_woken = False
        self._have_workers_changed = True

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "rig_steps_in_use": self._in_use,
            "rig_separate_steps": self._separate,
            "rig_bad_rows": self._count_bad_rows,
            "rig_latest_bad_rows": self._tallies.latest_records,
            "rig_step_totals": self._totals,
            "rig_permits": self._grant,
            "rig_show_write": self._show_write,
            "rig_idle_while_loading": self._idle_while_loading,
            "rig_end_write": self._end_write,
        }

    def restart(self, scheduler: Scheduler) -> None:
        self._publish()  # The scheduler has emptied its metadata.

    async def before_close(self) -> None:
        self._small_results.close()
        self._slow_calls.close()

    def update_graph(
        self, scheduler: Scheduler, *, client: str, tasks: list[Any], keys: set[Any], **_: Any
    ) -> None:
        graph = [scheduler.tasks[key] for key in tasks]
        calls = traversal.calls_among(graph)
        known = list(filter(None, map(self._backpressure.tasks.get, tasks)))
        stages = {each.stage for each in known if each.stage}
        for record in known:
            self._backpressure.review(record)
        if calls or stages:
            self._follow_workers()
            own = self._add_graph(graph, calls, stages)
            self._loading.note_graph(own, client)
            if own and not any(stage.placement.is_sample for stage in own):
                self._runs.note_graph(own, (scheduler.tasks[key] for key in keys))
        if calls or known:
            self._wake()

    def _add_graph(
        self, graph: list[TaskState], calls: dict[TaskState, StepPlacement], earlier: set[Stage]
    ) -> list[Stage]:
        """Returns the stages that it has tasks for, in order."""
        records = self._backpressure.tasks
        # Those that are under way already are left to run.
        new = {task for task in graph if task.state == "released" and task.key not in records}
        by_use = {stage.placement.use: stage for stage in self._backpressure.stages}
        begun = (by_use[each.use] for each in calls.values() if each.use in by_use)
        surroundings = next((stage.surroundings for stage in begun), None) or Surroundings()
        for task in sorted(calls, key=lambda each: each.priority or ()):
            if (placement := calls[task]).use not in by_use:
                by_use[placement.use] = self._new_stage(placement, surroundings)
        stages = {task: by_use[placement.use] for task, placement in calls.items()}
        peers = frozenset(stages.values())
        has_device_data = any(stage.placement.has_device_data for stage in peers | earlier)
        pool = self._pools.gpus if has_device_data else self._pools.cpus
        later = traversal.after(calls, new)
        # What the steps' results will meet, such as the other side of a join.
        joined = traversal.before(later, new)
        for task in new:
            records[task.key] = record = PipelineTask(
                task, surroundings, stages.get(task), follows=task in later
            )
            if record.stage:
                record.stage.submitted += record.partitions
                self._restrict_call(task, record.stage)
            elif not _is_restricted(task) and not upstream.is_placed_by_shuffle(task):
                record.is_root = upstream.is_root(self.scheduler, task)
                record.peers = peers if task in joined else frozenset()
                task.worker_restrictions, task.loose_restrictions = pool, False

        def not_yet_feeding(task: TaskState) -> list[TaskState]:
            inputs = (records.get(each.key) for each in task.dependencies)
            return [each.task for each in inputs if each and not each.feeds]

        for task in traversal.reached(calls, not_yet_feeding):
            self._backpressure.make_feeder(records[task.key])
        for stage in (each for each in peers if each.placement.resources != {}):
            own = [task for task in stages if stages[task] is stage]
            self._missing.watch(f"the step {stage.placement.name}", stage.placement.resources, own)
        return [stage for stage in by_use.values() if stage in peers]

    def _new_stage(self, placement: StepPlacement, surroundings: Surroundings) -> Stage:
        permits = None
        if placement.concurrency:
            permits = self._permits.setdefault(placement.identity, Permits(placement.concurrency))
        return Stage(self._tallies.start(placement), surroundings, permits)

    def _restrict_call(self, task: TaskState, stage: Stage) -> None:
        task.loose_restrictions = False
        if (resources := stage.placement.resources) is not None:
            # Many tasks of an async step share a worker, which only has to have the resources.
            own = dict.fromkeys(resources, 0.0) if stage.permits else resources
            task.resource_restrictions = {**(task.resource_restrictions or {}), **own} or None
        elif not (task.worker_restrictions or task.host_restrictions):
            task.worker_restrictions = self._pools.only_cpus

    def transition(self, key: Any, start: str, finish: str, *_: Any, **details: Any) -> None:
        if self._runs.note_transition(key, finish, self.scheduler.tasks.get(key)):
            self._publish()
        if (record := self._backpressure.tasks.get(key)) is None:
            return
        self._measure(record, finish, details)
        if finish in ("processing", "queued"):
            return
        if finish == "waiting":
            self._backpressure.note_waiting(record)
        elif finish == "no-worker":
            self._backpressure.note_ready(record)
        elif finish == "forgotten":
            del self._backpressure.tasks[key]
        else:
            self._backpressure.note_ended(record)
        if record.follows and not record.needs_request:
            self._small_results.note_transition(record.task, start, finish, details)
        if record.stage and (report := (details.get("metadata") or {}).get(REPORT)):
            self._note_report(record.stage, Report(*report), record.input_bytes)
        self._wake()

    def _measure(self, record: PipelineTask, finish: str, details: Mapping[str, Any]) -> None:
        if record.stage:
            if finish == "waiting" and record.has_started:
                self._runs.note_redone(record.stage, details["stimulus_id"])
            record.has_started |= finish == "processing"
            return
        is_after = record.follows and not record.feeds
        if is_after and finish == "processing":
            record.surroundings.running_after.add(record)
        else:
            record.surroundings.running_after.discard(record)
        for each in details.get("startstops") or ():
            if each["action"] == "compute":
                seconds = each["stop"] - each["start"]
                record.surroundings.note_finished(time.monotonic(), seconds, is_after)

    def _note_report(self, stage: Stage, report: Report, input_bytes: int) -> None:
        stage.done += len(report.sizes)
        stage.tally.seconds += report.seconds * (stage.placement.concurrency or 1)
        rows = sum(report.sizes)
        stage.throughput.note_finished(time.monotonic(), rows, report.seconds, stage.slots)
        was_timed = stage.measured.are_timed
        stage.measured.add(report, input_bytes)
        stage.group_size = grouping.group_size(stage)
        self._have_workers_changed |= stage.is_divided and not was_timed
        if report.halved and not stage.has_warned:
            stage.has_warned = True
            text = halving_warning(stage.placement.name, *report.halved)
            warn(self.scheduler, "batch-halved", text)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = str(scheduler.workers[worker].name)
        self._note_workers()

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        for permits in self._permits.values():
            permits.drop(worker)
        self._runs.note_worker_left(self._names.pop(worker, worker), details["stimulus_id"])
        self._note_workers()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._loading.drop_client(client)
        self._end_write(client, "cancelled", None)

    def log_event(self, topic: str, msg: Any) -> None:
        if upstream.is_status_change(msg):
            self._note_workers()

    def _note_workers(self) -> None:
        self._have_workers_changed = True
        self._wake()

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self.scheduler.loop.add_callback(self._advance)

    def _advance(self) -> None:
        self._is_woken = False
        if self._have_workers_changed:
            self._have_workers_changed = False
            self._follow_workers()
            # Their pool may have emptied, or filled, since Dask found them no worker.
            unplaced = map(
                self._backpressure.tasks.get, (t.key for t in upstream.unplaced(self.scheduler))
            )
            upstream.start(self.scheduler, [s.task for s in unplaced if s and s.held is None])
        count = len(self._backpressure.stages)
        self._backpressure.advance()
        self._loading.advance(self._backpressure.stages)
        if len(self._backpressure.stages) != count:
            self._publish()

    def _follow_workers(self) -> None:
        workers = staying(self.scheduler)
        self._pools.update(workers)
        self._division.assign(self._backpressure.stages, workers)

    def tick(self) -> None:
        if self._backpressure.stages:
            # No event tells of `Worker.set_resources`.
            self._follow_workers()
            self._advance()
            self._slow_calls.check(self._backpressure.stages)
            self._publish()
        can_go_on = self.scheduler.running and all(
            stage.slots for stage in self._backpressure.stages
        )
        if can_go_on and self.scheduler.no_workers_timeout:
            for task in upstream.unplaced(self.scheduler):
                if (record := self._backpressure.tasks.get(task.key)) and record.held:
                    upstream.restart_timeout(self.scheduler, task)

    def _publish(self) -> None:
        activities = {
            "writes": [run.progress for run in self._runs.active if run.progress],
            "steps": activities_of(self._backpressure.stages, time.monotonic()),
            "recent_pipelines": list(self._runs.recent),
        }
        for kind, listed in activities.items():
            self.scheduler.set_metadata(["dask-rig-activities", kind], listed)

    def _show_write(
        self, id: str, client: str, name: str, expected: dict[str, int], progress: dict[str, Any]
    ) -> int:
        """Returns the cluster's threads, which the write has to keep busy."""
        self._runs.note_write(id, client, name, expected, progress)
        self._publish()
        for stream in self.scheduler.stream_comms.values():
            forget_sent_messages(stream)
        return sum(worker.nthreads for worker in staying(self.scheduler))

    def _idle_while_loading(self, uses: list[str]) -> dict[str, int]:
        stages = self._backpressure.stages
        if not any(s.placement.use in uses and self._loading.is_loading(s) for s in stages):
            return {}
        idle = set(staying(self.scheduler)).difference(*(each.slots_by_worker for each in stages))
        return {w.address: w.nthreads for w in idle if w.address in self._pools.cpus}

    def _end_write(self, id: str, outcome: str, error: str | None) -> None:
        self._runs.end_writes(id, outcome, error)
        self._advance()
        self._publish()

    def _grant(self, identity: str, address: str, **held: int) -> tuple[int | None, float]:
        stages = (s for s in self._backpressure.stages if s.placement.identity == identity)
        if (permits := self._permits.get(identity)) is None:
            return None, 0
        self._wake()
        if next(stages, None) is None or address not in self.scheduler.workers:
            permits.drop(address)
            return None, 0
        return permits.grant(address, **held)

    def _totals(self, uses: list[str], with_records: bool) -> list[tuple[Any, ...]]:
        return list(map(tuple, self._tallies.totals(uses, with_records)))

    def _count_bad_rows(self, use: str, notes: list[Note]) -> str | None:
        stage = next((s for s in self._backpressure.stages if s.placement.use == use), None)
        if stage is None:
            return "the computation has ended"
        if not (verdict := stage.tally.add_all(notes)) and (warning := stage.tally.take_warning()):
            warn(self.scheduler, "bad-rows", warning)
        return verdict

    def _in_use(self, address: str) -> tuple[list[str], list[str]]:
        """The steps with work left: those that this worker may keep, and those that it may not."""
        identities = {stage.placement.identity for stage in self._backpressure.stages}
        identities |= self._loading.sampled()
        elsewhere = self._division.kept_off(address)
        return list(identities - elsewhere), list(elsewhere)

    def _separate(self, identities: list[str]) -> bool:
        self._loading.drop_samples(identities)
        stages, workers = self._backpressure.stages, staying(self.scheduler)
        return self._division.separate(identities, stages, workers)

    def workers_wanted(self, seconds: float) -> int:
        """To finish in that time. Dask sees only the few partitions that have reached a step."""
        targets, everyone = [0], len(staying(self.scheduler))
        for run in self._runs.active:
            if run.progress and not run.expected:  # A write with no step.
                left = run.progress["partitions"] - run.progress["done"]
                work = everyone * (run.progress["seconds_left"] or 0)
                targets.append(min(left, math.ceil(work / seconds)))
        for stage in self._backpressure.stages:
            workers = len(stage.slots_by_worker)
            others = everyone - workers
            if workers and stage.measured.tasks:
                slots = min(stage.tasks_left, stage.seconds_left / seconds)
                wanted = math.ceil(slots * workers / stage.slots)
                targets.append(others + min(wanted, stage.placement.workers or wanted))
            elif workers or self._missing.could_come(stage.placement.resources):
                targets.append(others + 1)
        return max(targets)

    def demands(self, seconds: float) -> Iterator[Demand]:
        return demands_of(self._backpressure.stages, self._backpressure.tasks.values(), seconds)

    def answers_for(self, task: TaskState) -> bool:
        return task.key in self._backpressure.tasks


def _is_restricted(task: TaskState) -> bool:
    return bool(task.resource_restrictions or task.worker_restrictions or task.host_restrictions)
