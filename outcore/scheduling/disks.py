"""Refusing a run that the disk cannot hold, and explaining the disk's failures."""

from __future__ import annotations

import errno
from collections import Counter
from collections.abc import Iterable

import dask.config

from outcore.base.errors import BudgetError, JobStoppedError, OutcoreError
from outcore.base.temporary import find_temporary_folder, is_in_memory
from outcore.base.units import format_bytes
from outcore.scheduling.options import Options
from outcore.scheduling.planning.summary import PlanData
from outcore.storage.tiles.layout import Tiles


class name_io_errors:
    """Turn the operating system's errors into a JobStoppedError that says what to do."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not isinstance(error, OSError) or isinstance(error, OutcoreError):
            return
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise JobStoppedError(f"the disk is full ({error}); free some space") from error
        raise JobStoppedError(f"reading or writing failed ({error}); check the storage") from error


def check_temporary_folder(plan: PlanData, options: Options) -> None:
    """Refuse a run that would go over its budget by writing to a temporary folder in memory."""
    if options.scratch or dask.config.get("temporary-directory", None):
        return
    size = plan.scratch_bytes + sum(each.bytes_written for each in plan.stages if each.is_result)
    if size > plan.memory - plan.peak_memory and is_in_memory(folder := find_temporary_folder()):
        raise BudgetError(
            f"the run would keep {format_bytes(size)} of scratch in {folder}, which is in memory; "
            "give scratch= (--scratch) a folder on a disk, or that folder to use it anyway"
        )


def check_disks(plan: PlanData, places: Iterable[Tiles]) -> None:
    """Refuse a plan whose results and scratch need more room than a disk has."""
    results: Counter[int] = Counter()
    scratch: Counter[int] = Counter()
    folders = {}
    for place, stage in zip(places, plan.stages, strict=True):
        folder = place.location
        if folder is not None and stage.bytes_written and (disk := folder.device()) is not None:
            folders[disk] = folder.nearest_existing()
            (results if stage.is_result else scratch)[disk] += stage.bytes_written
    for disk, folder in folders.items():
        needed = results[disk] + min(scratch[disk], plan.scratch_bytes)
        if needed > (free := folder.free_bytes()):
            raise BudgetError(
                f"the run needs {format_bytes(needed)} on the disk that holds {folder}, which has "
                f"{format_bytes(int(free))} free; make room, or put the output or scratch= "
                "elsewhere"
            )
