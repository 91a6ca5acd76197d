"""Sending a run's snapshots to the scheduler."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from outcore.display.following import Refresh, View
from outcore.display.outcome import take_snapshot
from outcore.display.tile_maps import TileMaps
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Progress

_INTERVAL_SECONDS = 0.5
_ANSWER_SECONDS = 10

_clients_with_page: WeakSet[Any] = WeakSet()


def dashboard_view(options: Options) -> View:
    """Make the view that sends a run's snapshots to the scheduler."""
    # Without a brief wait, a client that closes at once would leave its run shown as lost.
    return View(partial(_feed, options), _INTERVAL_SECONDS, 0.25, _INTERVAL_SECONDS)


@contextmanager
def _feed(options: Options, progress: Progress) -> Iterator[Refresh]:
    client, maps = progress.client, TileMaps(progress)

    def send() -> None:
        with suppress(OSError):  # A busy scheduler may answer the next time.
            text = json.dumps(take_snapshot(progress, options, maps))
            if client.status == "running":
                handler = client.scheduler.outcore_snapshot
                client.sync(handler, client=client.id, text=text, callback_timeout=_ANSWER_SECONDS)

    add_page(client)
    yield send
    send()


def add_page(client: Any) -> None:
    """Put the page on the scheduler, unless this client has done so."""
    if client not in _clients_with_page:
        from outcore.display.dashboard.plugin import DashboardPage

        client.register_plugin(DashboardPage())
        _clients_with_page.add(client)


def wait_for_viewers(client: Any) -> None:
    """Before a cluster closes, let any page that is open fetch the end of the last run."""
    with suppress(Exception):  # The run's own outcome matters more.
        if client in _clients_with_page and client.sync(
            client.scheduler.outcore_is_viewed, callback_timeout=1
        ):
            time.sleep(3 * _INTERVAL_SECONDS)
