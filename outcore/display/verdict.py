"""One sentence that names what limits a run, and the remedy."""

from __future__ import annotations

import math

from outcore.base.units import format_bytes
from outcore.display import wording
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.timing import Times

_BUSY_SHARE = 0.6  # In a run that computes for less of its time, the largest loss is the limit.
_SHORT_TASK_SECONDS = 0.02


def find_limit(progress: Progress, options: Options) -> dict[str, str] | None:
    """Return the `limit`, which is a field of `Times`, and the sentence as `text`."""
    stages = progress.list_times()
    totals = {name: sum(getattr(each, name) for each in stages) for name in Times._fields}
    if not progress.tasks_done or not (whole := sum(totals.values())):
        return None
    limit = max(("reading", "committing", "idle"), key=totals.__getitem__)
    if totals["computing"] >= _BUSY_SHARE * whole:
        limit = "computing"
    if limit == "reading":
        what, remedy = "Waiting for reads", _advise_on_reads(progress, options)
    elif limit == "committing":
        what, remedy = "Committing tiles", "put the output and scratch= on faster storage"
    elif limit == "idle":
        what, remedy = "Threads idle", _advise_on_idleness(progress, stages)
    else:
        what, remedy = "Computing", "only more cores would make it much faster"
    return {"limit": limit, "text": f"{what} {totals[limit] / whole:.0%} of the time: {remedy}."}


def _advise_on_reads(progress: Progress, options: Options) -> str:
    plan = progress.plan
    passes = plan.bytes_read / max(1, progress.count_input_bytes() + plan.bytes_written)
    if passes < 2:
        return "the data is read about once, so it needs faster storage or more threads"
    repeats = f"the data is read about {passes:.0f} times"
    if options.max_tile:
        return f"{repeats}, which a larger max_tile would cut"
    room = progress.budget.room(compiled=False) if progress.budget else 0
    if max(stage.task_memory for stage in plan.stages) * plan.threads < room / 3:
        return f"{repeats}, in tiles that were cut for many threads, so fewer would read less"
    # Four times the memory doubles a tile's edge, and a product's reads fall as the edge grows.
    larger = 2 ** math.ceil(math.log2(4 * plan.memory))
    return f"{repeats}, and a budget of {format_bytes(larger)} should halve that"


def _advise_on_idleness(progress: Progress, stages: list[Times]) -> str:
    plan, threads = progress.plan, progress.threads
    at = max(range(len(stages)), key=lambda position: stages[position].idle)
    stage, tasks = plan.stages[at], wording.counted(plan.stages[at].tasks, "task")
    if stage.tasks < threads:
        return (
            f"{stage.name} has only {tasks} for {threads} threads, so cut it finer with max_tile, "
            "or use fewer workers"
        )
    if progress.budget and plan.threads < progress.budget.threads:
        return f"the budget has room for {wording.counted(plan.threads, 'task')} at once; raise it"
    if progress.workers_lost:
        return "workers were lost, and their tasks had to start again"
    if sum(stages[at][:3]) < _SHORT_TASK_SECONDS * stage.tasks:
        return f"the {tasks} of {stage.name} are too short to hand out, so use fewer workers"
    return f"the {tasks} of {stage.name} wait for one another, so fewer workers would do as well"
