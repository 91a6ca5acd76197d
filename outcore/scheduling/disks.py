"""Refusing a run that the disk cannot hold, and wording the disk's failures."""

from __future__ import annotations

import errno
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from outcore.base.errors import BudgetError, JobStoppedError, OutcoreError
from outcore.base.units import format_bytes
from outcore.scheduling.planning.summary import PlanData
from outcore.storage.files.local import LocalLocation
from outcore.storage.tiles.layout import Tiles


@contextmanager
def name_io_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, OutcoreError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise JobStoppedError(f"the disk is full ({error}); free some space") from error
        raise JobStoppedError(f"reading or writing failed ({error}); check the storage") from error


def check_disks(plan: PlanData, places: Iterable[Tiles]) -> None:
    results: Counter[int] = Counter()
    scratch: Counter[int] = Counter()
    folders = {}
    for place, stage in zip(places, plan.stages, strict=True):
        if isinstance(place.location, LocalLocation) and stage.bytes_written:
            folder = place.location
            while not folder.exists():
                folder = folder.parent
            device = os.stat(folder.path).st_dev
            folders[device] = folder
            (results if stage.is_result else scratch)[device] += stage.bytes_written
    for device, folder in folders.items():
        needed = results[device] + min(scratch[device], plan.scratch_bytes)
        if needed > (free := shutil.disk_usage(folder.path).free):
            raise BudgetError(
                f"the run needs {format_bytes(needed)} on the disk that holds {folder}, which has "
                f"{format_bytes(free)} free; make room, or put the output or scratch= elsewhere"
            )
