"""Starting a call's session, with those who watch its runs."""

from functools import partial

from outcore.display.dashboard.feed import dashboard_view
from outcore.display.following import following
from outcore.display.progress_bars import progress_view
from outcore.display.report import Report
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Watcher
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import remove_abandoned_once


def start_session(options: Options) -> Session:
    """Start a session with the displays and the report that the options ask for."""
    remove_abandoned_once(options)
    report = Report(options) if options.report else None
    watchers: list[Watcher] = [report.watch] if report else []
    if options.client is not None:
        watchers.append(partial(following, dashboard_view(options), at_once=True))
    if options.progress is None or options.progress:
        watchers.append(partial(following, progress_view(options), at_once=bool(options.progress)))
    return Session(options, watchers, report.write_failure if report else None)
