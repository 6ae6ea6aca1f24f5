"""Adding our page and figures to a scheduler's own web server."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

import dask.config
from distributed import Scheduler
from tornado import web

from dask_rig import extension
from dask_rig._upstream import patches
from dask_rig._upstream import scheduler_records as records
from dask_rig.errors import OptionError
from dask_rig.launch.losses import LossReporter
from dask_rig.launch.roles import is_handover_store
from dask_rig.monitor import pages, prometheus
from dask_rig.monitor.history import SAMPLE_SECONDS, History
from dask_rig.monitor.observer import Observer, status_in
from dask_rig.monitor.plots import plots_of
from dask_rig.monitor.table import View
from dask_rig.pipeline.missing_resources import MissingResources

PAGE = "rig"
_SCRIPTS = str(Path(__file__).with_name("static"))


def attach(scheduler: Scheduler) -> None:
    """Serve the page at /rig, add our figures to /metrics, and keep track of faults and losses.

    It does not change how tasks are scheduled.
    A second call does nothing. Call it in the scheduler's process, before or after its start.
    """
    if not isinstance(scheduler, Scheduler):
        raise OptionError(
            f"dask_rig.monitor is for a scheduler, not a {type(scheduler).__name__}; "
            "preload it with `dask scheduler --preload dask_rig.monitor`"
        )
    # First, so that a worker's end is listed before the loss of its data.
    extension.install(scheduler, Observer)
    extension.install(scheduler, LossReporter)
    extension.install(scheduler, MissingResources)
    extension.install(scheduler, _Page)


class _Page(extension.Part):
    name = "dask-rig-page"
    tick_seconds = SAMPLE_SECONDS

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._history = History()
        self._navigation = _join_navigation_bar(scheduler)
        prefix = records.http_prefix(scheduler)
        routes: list[Any] = [
            (f"{prefix}{PAGE}(/live)?", _PageHandler, {"page": self}),
            # Relative, as the page's own links are, since a proxy may have put a path in front.
            (f"{prefix}{PAGE}/", web.RedirectHandler, {"url": f"../{PAGE}", "permanent": False}),
            (f"{prefix}{PAGE}/static/(.*)", _ScriptHandler, {"path": _SCRIPTS}),
        ]
        scheduler.http_application.add_handlers(".*$", routes)
        if metrics := records.http_routes(scheduler).get(f"{prefix}metrics"):
            patches.apply(
                patches.METRICS_ROUTE, metrics, target=lambda usual: _with_figures(usual, scheduler)
            )

    def tick(self) -> None:
        workers, stores = {}, []
        for address, worker in self.scheduler.workers.items():
            if is_handover_store(worker.extra):
                stores.append(worker.metrics)
            else:
                workers[address] = worker.metrics
        self._history.record(time.monotonic(), workers, stores)

    @property
    def is_over(self) -> bool:
        return self.scheduler.status.name in ("closing", "closed")

    async def html(self, template: str, view: View) -> str:
        if not self._history.samples:
            self.tick()
        # A filter looks at every worker, which is too much for the scheduler's loop.
        return await asyncio.to_thread(
            pages.render,
            template,
            status_in(self.scheduler),
            view,
            charts=plots_of(list(self._history.samples)),
            seconds=SAMPLE_SECONDS,
            **self._navigation,
        )


def _join_navigation_bar(scheduler: Scheduler) -> dict[str, Any]:
    """What Dask's frame is drawn from. Without its dashboard, bokeh is left unimported."""
    dashboard: Any = sys.modules.get("distributed.dashboard.scheduler")
    if not hasattr(dashboard, "template_variables") or not any(
        hasattr(application, "app_paths") for application in scheduler.http_application.applications
    ):
        return {"pages": [PAGE, "info"]}
    # Memoised for each scheduler, so this is the list that Dask's own pages show.
    variables: dict[str, Any] = dashboard.template_variables(scheduler)
    if patches.apply(patches.NAVIGATION_BAR):
        variables["pages"].insert(2, PAGE)
    return variables


class _PageHandler(web.RequestHandler):
    def initialize(self, page: _Page) -> None:
        self._page = page

    async def get(self, live: str | None) -> None:
        self.set_header("Cache-Control", "no-store")
        if self._page.is_over:
            # A browser's open connection outlasts the listener, while the loop runs on.
            self.send_error(503)
            return
        template = "rig-live.html" if live else "rig.html"
        sort = self.get_argument("sort", View().sort)
        view = View(
            opened=self.get_arguments("host", strip=False),
            sort=sort.removeprefix("-"),
            is_descending=sort.startswith("-"),
            filter=self.get_argument("filter", ""),
        )
        self.write(await self._page.html(template, view))


class _ScriptHandler(web.StaticFileHandler):
    def set_extra_headers(self, path: str) -> None:
        # The next scheduler on this port may be of another version.
        self.set_header("Cache-Control", "no-cache")


def _with_figures(usual: Any, scheduler: Scheduler) -> Any:
    """Rather than a collector in the process-wide registry, which all schedulers would share."""

    class WithFigures(usual):  # type: ignore[misc]
        async def get(self) -> None:
            super().get()
            namespace = dask.config.get("distributed.dashboard.prometheus.namespace")
            # For a thousand workers it takes a tenth of a second.
            text = await asyncio.to_thread(prometheus.exposition, status_in(scheduler), namespace)
            self.write(f"\n{text}")

    return WithFigures
