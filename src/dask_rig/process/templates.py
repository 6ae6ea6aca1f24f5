"""The launcher's side of its template processes."""

import asyncio
import contextlib
import errno
import os
import pickle
import socket
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from dask_rig.background import Background
from dask_rig.errors import LaunchError
from dask_rig.process.descriptors import share_with
from dask_rig.process.interpreter import TemplateProcess
from dask_rig.process.messages import DISMISS, FORK, TemplateSettings
from dask_rig.process.template_main import MESSAGE_BYTES
from dask_rig.process.trees import describe_exit

_EXIT_SECONDS, _QUEUE_SECONDS = 5.0, 0.005

#: Takes an event's action and its one line of text.
Report = Callable[[str, str], None]
#: Takes a spec's `read_once` and `imports`.
Start = Callable[[frozenset[tuple[str, str]], bool], TemplateProcess]


@dataclass(frozen=True)
class TemplateSpec:
    """Everything that a fork cannot change. Workers with one spec share a template."""

    #: Variables that count only at exec or import. They may hold secrets.
    read_once: frozenset[tuple[str, str]] = field(repr=False)
    modules: tuple[str, ...]
    imports: bool
    #: The plugins that have restarted the worker, and may have changed what is on disk.
    plugins: tuple[Hashable, ...] = ()


class Template:
    def __init__(self, spec: TemplateSpec, pid_file: str | None, pool: "TemplatePool") -> None:
        self._started = pool.start(spec.read_once, spec.imports)
        self._control = self._started.control
        share_with(self._started.process.pid)
        with contextlib.suppress(OSError):  # If it is dead already, _follow will see.
            self._control.send(pickle.dumps(TemplateSettings(spec.modules, pid_file)))
        self._control.setblocking(False)
        self._spec, self._pool = spec, pool
        self._versions: Mapping[str, int] = {}
        self._answered = asyncio.Event()
        self._sending = asyncio.Lock()
        self._is_ready = self._is_dismissed = False
        self.ended = pool.followers.start(self._follow())

    @property
    def is_usable(self) -> bool:
        """False once it has died, or a library that it holds was upgraded."""
        try:
            unchanged = all(os.stat(f).st_mtime_ns == at for f, at in self._versions.items())
        except OSError:
            return False
        return unchanged and not self.has_exited

    @property
    def has_exited(self) -> bool:
        return self._started.process.poll() is not None

    async def wait_ready(self) -> None:
        await self._answered.wait()
        if not self._is_ready:
            how = describe_exit(self._started.process.returncode)
            raise LaunchError(
                f"the template process {how} while importing; look above for its error, "
                "or try multiprocessing_method='spawn'"
            )

    async def fork(self, descriptors: contextlib.AbstractContextManager[list[int]]) -> None:
        """They are opened only when next in line. Their peers see if the template died."""
        await self._request(FORK, descriptors)

    async def _request(
        self, request: bytes, descriptors: contextlib.AbstractContextManager[list[int]]
    ) -> None:
        """In order. The socket holds only a few hundred, and the kernel so many descriptors."""
        async with self._sending:
            with descriptors as opened:
                while not self._try_to_send(request, opened):
                    await asyncio.sleep(_QUEUE_SECONDS)

    def _try_to_send(self, request: bytes, descriptors: list[int]) -> bool:
        """False if it is worth trying again."""
        try:
            socket.send_fds(self._control, [request], descriptors)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS)
        return True

    def dismiss(self) -> None:
        """It exits after its last keeper."""
        self._is_dismissed = True
        if not self._is_ready:
            self._started.process.kill()
        self._pool.followers.start(self._request(DISMISS, contextlib.nullcontext([])))

    def kill(self) -> None:
        self._started.process.kill()

    async def _follow(self) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while reply := await loop.sock_recv(self._control, MESSAGE_BYTES):
                answer = pickle.loads(reply)
                self._versions, self._is_ready = answer.versions, True
                self._answered.set()
                if answer.unsafe:
                    self._pool.report(
                        "template-unsafe",
                        f"starting each worker afresh, which is slower, because {answer.unsafe}"
                        " in the template process",
                    )
        self._control.close()
        self.kill()
        for _ in range(int(_EXIT_SECONDS / 0.005)):
            if self.has_exited:
                break
            await asyncio.sleep(0.005)
        self._answered.set()
        if self._is_ready and not self._is_dismissed:
            how = describe_exit(self._started.process.returncode)
            self._pool.report("template-replaced", f"the template process {how}; replacing it")
            with contextlib.suppress(OSError):  # The next worker to start will try again.
                self._pool.for_spec(self._spec)


class TemplatePool:
    """One template per spec that some worker uses."""

    def __init__(self, start: Start, pid_file: str | None, report: Report) -> None:
        self.start, self.report = start, report
        self.followers = Background("following a template process")
        self._pid_file = pid_file
        self._current: dict[TemplateSpec, Template] = {}
        self._users: dict[Hashable, TemplateSpec] = {}
        self._running: set[Template] = set()

    def acquire(self, user: Hashable, spec: TemplateSpec) -> Template:
        self._users[user] = spec
        for unused in self._current.keys() - self._users.values():
            self._current.pop(unused).dismiss()
        return self.for_spec(spec)

    def release(self, user: Hashable) -> None:
        """Its template stays, for a later scale-up, until another is wanted."""
        self._users.pop(user, None)

    def for_spec(self, spec: TemplateSpec) -> Template:
        template = self._current.get(spec)
        if template is None or not template.is_usable:
            if template is not None and not template.has_exited:
                template.dismiss()
            fresh = self._current[spec] = Template(spec, self._pid_file, self)
            self._running.add(fresh)
            fresh.ended.add_done_callback(lambda _: self._running.discard(fresh))
            return fresh
        return template

    async def close(self) -> None:
        templates = list(self._running)
        for end in (Template.dismiss, Template.kill):
            for template in templates:
                end(template)
            await self.followers.wait(_EXIT_SECONDS)
        self.followers.cancel()
        self._current.clear()
