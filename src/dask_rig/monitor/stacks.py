"""The stacks of a cluster's ranks and steps, which the scheduler gathers on request."""

import asyncio
import contextlib
import pickle
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.utils import format_time
from distributed.scheduler import WorkerState

from dask_rig import extension
from dask_rig._upstream.scheduling import run_in_worker
from dask_rig.gang.coordinator import Coordinator
from dask_rig.gang.queue import listed
from dask_rig.pipeline.batching import calls_under_way
from dask_rig.planning.records import counted
from dask_rig.process.stacks import grouped

# A worker may itself wait for a step's process, which takes up to 1.5 s.
_ANSWER_SECONDS, _NANNY_SECONDS = 3.0, 2.0


class _Call(NamedTuple):
    step: str
    partition: int
    where: str
    seconds: float
    stack: str
    worker: str


class Stacks(extension.Part):
    name = "dask-rig-stacks"

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {"rig_stacks": self._sections}

    async def _sections(self, all_threads: bool) -> list[str]:
        """One for each gang, each step, and each kind of worker that does not answer."""
        busy = [worker for worker in self.scheduler.workers.values() if worker.processing]
        gangs, answers = await asyncio.gather(
            self._of_gangs(all_threads), asyncio.gather(*map(self._ask, busy))
        )
        calls = [call for own in answers if not isinstance(own, str) for call in own]
        silent = {str(w.name): a for w, a in zip(busy, answers, strict=True) if isinstance(a, str)}
        return [*gangs, *_of_steps(calls), *_of_workers(silent)]

    async def _of_gangs(self, all_threads: bool) -> list[str]:
        coordinator = extension.find(self.scheduler, Coordinator)
        found = await coordinator.stacks(all_threads) if coordinator else {}
        return [_section(f"Gang {label}", text) for label, text in found.items()]

    async def _ask(self, worker: WorkerState) -> list[_Call] | str:
        """Its calls of steps or, if it does not answer, the stacks of its threads."""
        function: Any = _pickled_calls  # The worker awaits it.
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                found = await run_in_worker(self.scheduler, worker.address, function)
        except ImportError:  # A plain worker need not have dask-rig.
            return []
        except OSError:
            return await self._ask_nanny(worker)
        return [_Call._make([*call, str(worker.name)]) for call in pickle.loads(found)]

    async def _ask_nanny(self, worker: WorkerState) -> str:
        if worker.nanny and "rig" in worker.extra:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_NANNY_SECONDS):
                    return str(await self.scheduler.rpc(worker.nanny).rig_dump_stacks())
        return "It does not answer."


async def _pickled_calls() -> bytes:
    return pickle.dumps(await asyncio.to_thread(calls_under_way))


def _of_steps(calls: Sequence[_Call]) -> list[str]:
    sections = []
    for step in sorted({call.step for call in calls}):
        own = sorted((c for c in calls if c.step == step), key=lambda call: -call.seconds)
        groups = ([own[n] for n in group] for group in grouped([call.stack for call in own]))
        parts = (_section(_heading(group, len(own)), group[0].stack) for group in groups)
        sections.append(_section(f"Step {step}", "\n\n".join(parts)))
    return sections


def _heading(calls: Sequence[_Call], total: int) -> str:
    longest = calls[0]
    which = "" if len(calls) == 1 else "; the longest is"
    return (
        f"{counted(len(calls), 'call')} of {total}{which} for {longest.where}, "
        f"on {longest.worker}, now at {format_time(longest.seconds)}"
    )


def _of_workers(stacks: Mapping[str, str]) -> list[str]:
    names = list(stacks)
    groups = ([names[n] for n in group] for group in grouped(list(stacks.values())))
    return [_section(f"Worker{'s' * (len(g) > 1)} {listed(g)}", stacks[g[0]]) for g in groups]


def _section(heading: str, text: str) -> str:
    return f"{heading}:\n{textwrap.indent(textwrap.dedent(text), '  ')}"
