"""The scheduler's side: it keeps the latest snapshots, and serves them and the page read-only."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import SchedulerPlugin
from tornado import web

FORMAT_VERSION = 1
ENDED_RUNS_KEPT = 8

_STATIC = str(Path(__file__).with_name("static"))  # The scheduler's site map needs a str.
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"


class DashboardPage(SchedulerPlugin):
    """A scheduler plugin that adds outcore's page to the dashboard."""

    name, idempotent = "outcore-dashboard", True

    def start(self, scheduler: Any) -> None:  # type: ignore[override]
        self._scheduler = scheduler
        self._runs: dict[
            str, tuple[str, dict[str, Any]]
        ] = {}  # Each has its client. The oldest is first.
        self._has_dashboard = False
        scheduler.handlers["outcore_snapshot"] = self._receive
        application = scheduler.http_application
        for prefix in {"", *(getattr(each, "prefix", "") for each in application.applications)}:
            routes = [
                (rf"{prefix}/outcore()", _Static, {"path": _STATIC}),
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
        self._runs[run["id"]] = client, run
        ended = [run["id"] for run in self._newest_first() if run["status"] != "running"]
        for old in ended[ENDED_RUNS_KEPT:]:
            del self._runs[old]

    def _newest_first(self) -> list[dict[str, Any]]:
        lost = {"status": "lost", "seconds_left": None}
        return [
            run | lost if run["status"] == "running" and by not in self._scheduler.clients else run
            for by, run in reversed(self._runs.values())
        ]

    def state(self) -> dict[str, Any]:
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
