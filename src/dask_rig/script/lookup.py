"""Asking the script for a name that plain pickle wrote and no task carried.

The question goes by way of the scheduler, to the client that submitted the task.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler, rpc
from distributed.scheduler import TaskState

from dask_rig import extension
from dask_rig._upstream import clients
from dask_rig._upstream.distributed import SchedulerRpc
from dask_rig.script import client
from dask_rig.script.client import TOPIC, Answer, Question, Submission

_ANSWER_SECONDS = 60.0
_MOVE_IT = "define it in a module that workers can import"


class ScriptNames(extension.Part):
    name = "dask-rig-script-names"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._submissions: weakref.WeakKeyDictionary[TaskState, Submission]
        self._submissions = weakref.WeakKeyDictionary()
        self._requests = itertools.count()
        self._waiting: dict[int, asyncio.Future[Answer]] = {}

    def handlers(self) -> Mapping[str, Callable[..., Any]]:
        return {"rig_script_name": self._look_up, "rig_script_answer": self._take_answer}

    def update_graph(
        self, scheduler: Scheduler, *, client: str, tasks: list[Key], stimulus_id: str, **_: Any
    ) -> None:
        if client in clients.subscribers(scheduler, TOPIC):
            submission = Submission(client, stimulus_id)
            for key in tasks:
                if (task := scheduler.tasks.get(key)) and task.state == "released":
                    self._submissions[task] = submission

    async def _look_up(self, question: Any, key: Key | None, submission: Any) -> tuple[Any, ...]:
        if not submission and (task := self.scheduler.tasks.get(key)):  # type: ignore[arg-type]
            submission = self._submissions.get(task)
        scripts = clients.subscribers(self.scheduler, TOPIC)
        if submission:
            asker, stimulus_id = submission
            if asker not in scripts:
                return tuple(Answer(problem=f"its client has closed; {_MOVE_IT}"))
            return tuple(await self._ask(asker, question, stimulus_id))
        if not scripts:
            # The script may have made this scheduler, and no client yet.
            return tuple(await asyncio.to_thread(client.answer, Question(*question), None))
        answers = set(await asyncio.gather(*(self._ask(each, question, None) for each in scripts)))
        found = [answer for answer in answers if answer.pickled]
        if len(found) > 1:
            return tuple(Answer(problem=f"several clients' scripts define it; {_MOVE_IT}"))
        return tuple(found[0] if found else max(answers, key=lambda each: bool(each.problem)))

    async def _ask(self, script: str, question: Any, stimulus_id: str | None) -> Answer:
        request = next(self._requests)
        reply = self._waiting[request] = asyncio.Future[Answer]()
        clients.send_event(self.scheduler, script, TOPIC, (request, question, stimulus_id))
        try:
            # Less than the asker waits, so that it hears why.
            return await asyncio.wait_for(reply, 0.9 * _ANSWER_SECONDS)
        except TimeoutError:
            return Answer(problem=f"its client does not answer; {_MOVE_IT}")
        finally:
            del self._waiting[request]

    def _take_answer(self, request: int, pickled: bytes | None, **rest: Any) -> None:
        if (reply := self._waiting.get(request)) and not reply.done():
            reply.set_result(Answer(pickled and bytes(pickled), **rest))


async def prepare(scheduler: SchedulerRpc) -> None:
    """Through an rpc. From now on the scheduler notes which client submits each task."""
    with contextlib.suppress(extension.ExtensionError, OSError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            await extension.ensure_installed(scheduler, ScriptNames)


def ask(
    contact: bytes, question: Question, key: Key | None, submission: Submission | None
) -> Answer:
    """It blocks, as it must inside pickle. With a thread and a connection of its own each time,
    it works on a worker's event loop and in a fork.
    """
    address, security, server_hostname = pickle.loads(contact)
    arguments = security.get_connection_args("worker")
    if server_hostname:
        arguments["server_hostname"] = server_hostname

    async def call() -> Answer:
        try:
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                rpc(address, connection_args=arguments) as scheduler,
            ):
                await extension.ensure_installed(scheduler, ScriptNames)
                origin = submission and tuple(submission)
                reply = await scheduler.rig_script_name(
                    question=tuple(question), key=key, submission=origin
                )
                return Answer(*reply)
        except Exception as error:
            return Answer(problem=f"the scheduler did not pass the question on ({error!r})")

    # Not an executor, which refuses work in a fork of a thread and at exit.
    result: concurrent.futures.Future[Answer] = concurrent.futures.Future()
    threading.Thread(target=lambda: result.set_result(asyncio.run(call())), daemon=True).start()
    try:
        return result.result(1.1 * _ANSWER_SECONDS)
    except TimeoutError:
        return Answer(problem=f"the scheduler does not answer; {_MOVE_IT}")
