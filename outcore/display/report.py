"""The `report` option: a run's planned and measured figures, as JSON."""

from __future__ import annotations

import dataclasses
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from outcore.base.errors import InvalidArgumentError
from outcore.base.version import __version__
from outcore.display.wording import without_secrets
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Progress
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location

FORMAT_VERSION = 1


def cleared_report(options: Options) -> Location:
    """Locate the report, and remove an earlier one, which could pass for this call's."""
    location = locate(options.report, options.storage_options)
    if isinstance(location, LocalLocation):
        if not location.parent.is_folder():
            raise _make_refusal(location, f"there is no folder {location.parent}")
        # Renaming a report into place would replace a device or a pipe.
        if os.path.exists(location.path) and not os.path.isfile(location.path):
            raise _make_refusal(location, "it is not a regular file")
    try:
        if location.is_folder():  # An object store may read a folder as an empty file.
            raise _make_refusal(location, "it is a folder")
        if location.exists():
            with location.open() as file:
                is_json = file.read(1) in (b"", b"{")
            if not is_json:
                raise _make_refusal(location, "it holds something other than JSON")
            location.remove()
    except OSError as error:
        raise _make_refusal(
            location, without_secrets(str(error), options.storage_options)
        ) from None
    return location


def _make_refusal(location: Location, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"report: cannot write {location}: {cause}; give another path")


def outcome(progress: Progress, options: Options) -> dict[str, Any]:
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
        "fraction": progress.fraction,
        "workers": plan.workers,
        "threads": plan.threads,
        "memory_budget": plan.memory,
        "tiles": {"computed": progress.tiles_computed, "resumed": progress.tiles_resumed},
        "planned": {name: getattr(plan, name) for name in (*shared, "scratch_bytes")}
        | {"tasks": progress.tasks},
        "measured": {name: getattr(progress, name) for name in shared}
        | {"tasks": progress.tasks_done, "restarted_tasks": progress.tasks_restarted},
    }


@contextmanager
def reporting(location: Location, options: Options, progress: Progress) -> Iterator[None]:
    """Write the report at the start too, to test the path and in case the driver dies."""

    def write() -> InvalidArgumentError | None:
        if progress.is_probe:
            return None
        report = {
            "format_version": FORMAT_VERSION,
            "outcore": __version__,
            **outcome(progress, options),
            "stages": [dataclasses.asdict(stage) for stage in progress.plan.stages],
        }
        try:
            location.parent.put(location.name, [json.dumps(report, indent=2).encode(), b"\n"])
        except Exception as error:  # Each object store has errors of its own.
            return _make_refusal(location, without_secrets(str(error), options.storage_options))
        return None

    if refusal := write():
        raise refusal
    try:
        yield
    finally:
        if refusal := write():  # The run's own result or error matters more.
            warnings.warn(str(refusal), RuntimeWarning, stacklevel=1)
