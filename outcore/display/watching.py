"""Who watches a run."""

from functools import partial

from outcore.display.dashboard.feed import dashboard_view
from outcore.display.following import following
from outcore.display.progress_bars import progress_view
from outcore.display.report import cleared_report, reporting
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Watcher


def watchers(options: Options) -> list[Watcher]:
    """Make the displays and the report that the options ask for."""
    found: list[Watcher] = []
    if options.report:
        found.append(partial(reporting, cleared_report(options), options))
    if options.client is not None:
        found.append(partial(following, dashboard_view(options), at_once=True))
    if options.progress is None or options.progress:
        found.append(partial(following, progress_view(), at_once=bool(options.progress)))
    return found
