"""The state of a run as plain data. The report and the page are both made from it."""

from __future__ import annotations

from typing import Any

from outcore.base.redaction import without_secrets
from outcore.display.run_view import describe_wait
from outcore.display.tile_maps import TileMaps
from outcore.display.verdict import find_limit
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Progress

_LONGEST_ERROR = 4000


def summarize_run(progress: Progress, options: Options) -> dict[str, Any]:
    """Collect what the report and the dashboard both say about a run."""
    plan = progress.plan
    shared = ("seconds", "peak_memory", "flops", "bytes_read", "bytes_written")
    return {
        "id": progress.id,
        "title": progress.title,
        "output": progress.output,
        "started": progress.started,
        "status": progress.status,
        "error": progress.error and without_secrets(progress.error, options.storage_options),
        "resumable": progress.is_resumable,
        "fraction": progress.fraction,
        "workers": plan.workers,
        "threads": plan.threads,
        "memory_budget": plan.memory,
        "tiles": {"computed": progress.tiles_computed, "resumed": progress.tiles_resumed},
        "planned": {name: getattr(plan, name) for name in (*shared, "scratch_bytes", "requests")}
        | {"tasks": progress.tasks},
        "measured": {name: getattr(progress, name) for name in shared}
        | {
            "tasks": progress.tasks_done,
            "restarted_tasks": progress.tasks_restarted,
            "lost_workers": progress.workers_lost,
            "retries": progress.retries,
        },
        "verdict": find_limit(progress, options),
    }


def take_snapshot(progress: Progress, options: Options, maps: TileMaps) -> dict[str, Any]:
    """Collect all that the page shows about a run."""
    facts, times = summarize_run(progress, options), progress.list_times()
    measured = facts["measured"]
    seconds = max(measured["seconds"], 1e-6)
    return facts | {
        "error": facts["error"] and facts["error"][:_LONGEST_ERROR],
        "seconds_left": progress.seconds_left,
        "waiting": describe_wait(progress),
        "flops_per_second": measured["flops"] / seconds,
        "read_bytes_per_second": measured["bytes_read"] / seconds,
        "written_bytes_per_second": measured["bytes_written"] / seconds,
        "stage_count": len(progress.plan.stages),
        "stages": [
            stage | {"measured_seconds": times[stage["number"] - 1]._asdict()}
            for stage in maps.current()
        ],
    }
