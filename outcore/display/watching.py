"""Who watches a run."""

from outcore.scheduling.options import Options
from outcore.scheduling.progress import Watcher


def watchers(options: Options) -> list[Watcher]:
    return []
