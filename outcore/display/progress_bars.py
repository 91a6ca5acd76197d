"""Progress for people: a bar in a notebook or a terminal, and plain lines anywhere else."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from outcore.display import run_view, wording
from outcore.display.following import Refresh, View
from outcore.display.verdict import find_limit
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Progress

LOG_SECONDS = 10.0
VERDICT_SECONDS = 10.0  # Nobody asks why a shorter run was slow.


def progress_view(options: Options) -> View:
    """Choose the display that suits a notebook, a terminal or a log."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return View(partial(_show_notebook_bar, options), 0.5)
    if _is_terminal():
        return View(partial(_show_terminal_bar, options), 0.2)
    return View(partial(_log_lines, options), LOG_SECONDS)


def _write_verdict(options: Options, progress: Progress) -> str:
    is_due = progress.status == "finished" and progress.seconds >= VERDICT_SECONDS
    return found["text"] if is_due and (found := find_limit(progress, options)) else ""


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


@contextmanager
def _log_lines(options: Options, progress: Progress) -> Iterator[Refresh]:
    def log(line: str) -> None:
        sys.stderr.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} outcore {line}\n")
        sys.stderr.flush()

    tasks, resumed = progress.tasks, progress.tiles_resumed
    log(
        f"{run_view.title(progress)}: started ({wording.counted(tasks, 'task')} to run, "
        f"{wording.counted(resumed, 'tile')} resumed)"
    )
    yield lambda: log(run_view.run_line(progress))
    if verdict := _write_verdict(options, progress):
        log(f"{run_view.title(progress)}: {verdict}")
    log(run_view.run_line(progress))


@contextmanager
def _show_notebook_bar(options: Options, progress: Progress) -> Iterator[Refresh]:
    from IPython.display import DisplayHandle

    def bundle() -> dict[str, str]:
        html = run_view.run_html(progress.status, progress, _write_verdict(options, progress))
        return {"text/html": html, "text/plain": run_view.run_line(progress)}

    handle = DisplayHandle()
    handle.display(bundle(), raw=True)
    yield lambda: handle.update(bundle(), raw=True)
    handle.update(bundle(), raw=True)


@contextmanager
def _show_terminal_bar(options: Options, progress: Progress) -> Iterator[Refresh]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def picture() -> Any:
        colour = run_view.COLOURS.get(progress.status, run_view.RUNNING_COLOUR)
        name = Text(run_view.title(progress), "bold")
        name.truncate(max(10, console.width - 56), overflow="ellipsis")
        bar = ProgressBar(1, progress.fraction, 24, complete_style=colour, finished_style=colour)
        line = Table.grid(padding=(0, 1))
        line.add_row(name, bar, Text(run_view.headline(progress)))
        notes = ", ".join(run_view.details(progress)), _write_verdict(options, progress)
        return Group(line, *(Text(f"  {note}", "dim") for note in notes if note))

    console = Console(stderr=True)
    # Swapping the process's streams from this thread would race with the user's own code.
    with Live(
        console=console,
        get_renderable=picture,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        live.refresh()
        progress.free_terminal = live.stop
        yield live.refresh
