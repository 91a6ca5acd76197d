"""The scheduler's side: it keeps the latest snapshots, and serves them and the page read-only."""

from __future__ import annotations

import json
import math
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from distributed import SchedulerPlugin
from tornado import web

from outcore.display.dashboard.leftovers import forget_ended_runs

FORMAT_VERSION = 1
ENDED_RUNS_KEPT = 8
_VIEWED_SECONDS = 3  # An open page asks for the state more often than this.

_STATIC = str(Path(__file__).with_name("static"))  # The scheduler's site map needs a str.
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"


class _ShownRun(NamedTuple):
    client: str
    snapshot: dict[str, Any]
    received: float


def _mark_lost(run: dict[str, Any]) -> dict[str, Any]:
    def stop(stage: dict[str, Any]) -> dict[str, Any]:
        tiles = stage["tiles"]
        waiting = tiles | {"running": 0, "waiting": tiles["waiting"] + tiles["running"]}
        return stage | {"tiles": waiting, "map": [row.replace("r", "w") for row in stage["map"]]}

    stages = list(map(stop, run["stages"]))
    return run | {"status": "lost", "seconds_left": None, "waiting": None, "stages": stages}


class DashboardPage(SchedulerPlugin):
    """A scheduler plugin that adds outcore's page to the dashboard."""

    name, idempotent = "outcore-dashboard", True

    def start(self, scheduler: Any) -> None:  # type: ignore[override]
        self._scheduler = scheduler
        self._runs: dict[str, _ShownRun] = {}  # The one that started first is first.
        self._has_dashboard, self._last_viewed = False, -math.inf
        scheduler.handlers.update(outcore_snapshot=self._receive, outcore_is_viewed=self._is_viewed)
        application = scheduler.http_application
        for prefix in {"", *(getattr(each, "prefix", "") for each in application.applications)}:
            routes = [
                (rf"{prefix}/outcore()", _Static, {"path": _STATIC}),
                # The target is relative, so that it holds behind a proxy's prefix.
                (rf"{prefix}/outcore/", web.RedirectHandler, {"url": "../outcore"}),
                (rf"{prefix}/outcore/(page\.css|page\.js)", _Static, {"path": _STATIC}),
                (rf"{prefix}/outcore\.json", _State, {"page": self}),
            ]
            application.add_handlers(r".*", routes)
        # Dask has no public way to add a link, and loads this module only if it has bokeh.
        with suppress(KeyError, AttributeError, TypeError):
            dashboard = sys.modules["distributed.dashboard.scheduler"]
            dashboard.template_variables(scheduler)["pages"].append("outcore")
            self._has_dashboard = bool(application.applications)

    def _receive(self, client: str, text: str) -> None:
        run = json.loads(text)
        self._runs[run["id"]] = _ShownRun(client, run, time.monotonic())
        ended = [each["id"] for each in self._newest_first() if each["status"] != "running"]
        # A long run that has only just ended must outlast the short ones that began after it.
        ended.sort(key=lambda name: self._runs[name].received, reverse=True)
        for old in ended[ENDED_RUNS_KEPT:]:
            del self._runs[old]
        if run["status"] != "running":
            forget_ended_runs(self._scheduler, ENDED_RUNS_KEPT)

    def _is_viewed(self) -> bool:
        return time.monotonic() - self._last_viewed < _VIEWED_SECONDS

    def _newest_first(self) -> list[dict[str, Any]]:
        clients = self._scheduler.clients
        return [
            _mark_lost(run) if run["status"] == "running" and by not in clients else run
            for by, run, _ in reversed(self._runs.values())
        ]

    def state(self) -> dict[str, Any]:
        self._last_viewed = time.monotonic()
        workers = [
            {"name": str(each.name), "memory": each.memory.process, "limit": each.memory_limit}
            for each in self._scheduler.workers.values()
        ]
        return {
            "format_version": FORMAT_VERSION,
            "has_dashboard": self._has_dashboard,
            "runs": self._newest_first(),
            "workers": sorted(workers, key=lambda each: (len(each["name"]), each["name"])),
        }


class _State(web.RequestHandler):
    def initialize(self, page: DashboardPage) -> None:
        self._page = page

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(self._page.state())


class _Static(web.StaticFileHandler):
    def parse_url_path(self, url_path: str) -> str:
        return url_path or "page.html"

    def set_extra_headers(self, path: str) -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("Cache-Control", "no-cache")
