"""A run in words and as HTML."""

from __future__ import annotations

from outcore.base.units import format_bytes
from outcore.display import wording
from outcore.display.rendering import render
from outcore.scheduling.running.progress import Progress

COLOURS = {"finished": "#2f9e6e", "failed": "#d9534f", "cancelled": "#d9962b"}
RUNNING_COLOUR = "#3b82d6"


def title(progress: Progress) -> str:
    """Name the run."""
    return wording.printable(
        f"planning ({progress.title})" if progress.is_probe else progress.title
    )


def headline(progress: Progress) -> str:
    """Sum up the state of the run in a few words."""
    percent, taken = f"{int(100 * progress.fraction)}%", wording.duration(progress.seconds)
    if progress.status == "finished":
        return f"finished in {taken}"
    if progress.status != "running":
        return f"{progress.status} at {percent} after {taken}"
    if waiting := describe_wait(progress):
        return f"{percent}, {waiting}"
    return f"{percent}, {wording.duration(max(1, round(progress.seconds_left or 0)))} left"


def describe_wait(progress: Progress) -> str | None:
    """Say what holds the run up, where an estimate of the time left would mislead."""
    if progress.status == "running" and progress.output and progress.tasks_done == progress.tasks:
        return "publishing the result"
    if (stall := progress.find_stall()) is None:
        return None
    tasks = f"{wording.counted(stall.tasks, 'task')} of {' and '.join(stall.stages)}"
    awaited = tasks if stall.tasks else "a worker to take a task"
    return f"no progress for {wording.duration(stall.seconds)}, waiting on {awaited}"


def details(progress: Progress) -> list[str]:
    """List the figures that follow the headline: tasks, faults that were outlived, and speeds."""
    counts = [
        (progress.tiles_resumed, "tile", "resumed"),
        (progress.workers_lost, "worker", "lost"),
        (progress.tasks_restarted, "task", "restarted"),
        (progress.retries, "I/O error", "retried"),
    ]
    seconds, moved = max(progress.seconds, 1e-6), progress.bytes_read + progress.bytes_written
    return [
        f"{progress.tasks_done:,} of {wording.counted(progress.tasks, 'task')}",
        *(f"{wording.counted(n, noun)} {verb}" for n, noun, verb in counts if n),
        *([f"{wording.flops(progress.flops / seconds)}/s"] if progress.flops > 1e6 else []),
        *([f"I/O {format_bytes(moved / seconds)}/s"] if moved else []),
    ]


def run_line(progress: Progress) -> str:
    """Describe the run in one line of text."""
    return f"{title(progress)}: {headline(progress)} ({', '.join(details(progress))})"


def run_html(status: str, progress: Progress | None, verdict: str = "") -> str:
    """Render the run. `status` covers the whole call, which may fail before or after the run."""
    colour = COLOURS.get(status, RUNNING_COLOUR)
    if progress is None:
        percent = 100 * (status == "finished")
        facts = {"title": "Run", "headline": status, "details": [], "verdict": ""}
        return render("run.html", colour=colour, percent=percent, **facts)
    return render(
        "run.html",
        colour=colour,
        percent=round(100 * progress.fraction, 1),
        title=title(progress),
        headline=headline(progress) if status == progress.status else status,
        details=details(progress),
        verdict=verdict,
    )
