"""Checking finished stores, and removing what failed runs left behind."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from outcore.base.errors import FormatError, IntegrityError, JobStoppedError, OutputExistsError
from outcore.base.regions import Coord
from outcore.base.retrying import retry
from outcore.scheduling.jobs.job import Job
from outcore.scheduling.jobs.status import is_running
from outcore.scheduling.workspace import SCRATCH_PREFIX, Workspace, find_owner
from outcore.storage.files.locate import locate
from outcore.storage.files.location import JOB_SUFFIX, Location
from outcore.storage.tiles.store import METADATA, TileStore


def verify(store: TileStore, output: Location) -> dict[Coord, str]:
    """Return the fault of each damaged tile, and note them beside `output` for repair."""

    def find_fault(coord: Coord) -> str | None:
        try:
            retry(store.check, coord)
        except IntegrityError as error:
            return str(error)
        return None

    coords = list(store.layout.tiles())
    with ThreadPoolExecutor(4) as pool:
        faults = {
            c: text for c, text in zip(coords, pool.map(find_fault, coords), strict=True) if text
        }
    if faults and not is_running(job := Job(output.resolve())):
        with suppress(OSError):  # A store on a read-only disk can still be checked.
            try:
                job.claim()
                job.update(damaged=list(faults))
            finally:
                job.release()
    return faults


def suspect_tiles(store: TileStore, job: Job) -> set[Coord]:
    """Return the tiles that `verify` noted, and those whose files look wrong in a listing."""
    files = store.location.files()
    finished = files[METADATA].version

    def looks_wrong(coord: Coord) -> bool:
        stat = files.get(store.name(coord))
        if stat is None or not stat.size:
            return True
        if isinstance(stat.version, int) and isinstance(finished, int) and stat.version > finished:
            return True
        return bool(store.shape) and stat.size != store.tile_bytes(coord)

    noted = set(map(tuple, job.read().get("damaged", ())))
    return {coord for coord in store.layout.tiles() if coord in noted or looks_wrong(coord)}


class Leftover(NamedTuple):
    """A job's or a run's folder, and what `clean` did with it."""

    folder: Location
    size: int
    outcome: str


def clean(path: Location, storage_options: Any, dry_run: bool) -> Iterator[Leftover]:
    """Remove the unfinished job for the output `path`, or the jobs and scratch in that folder."""
    jobs = [each.with_suffix(JOB_SUFFIX) for each in (path, path.resolve())]
    seen = set()
    for folder in (path, *jobs, *(path / name for name in path.children())):
        is_job = folder.name.endswith(JOB_SUFFIX)
        if not is_job and not folder.name.startswith(SCRATCH_PREFIX):
            continue
        if folder.is_link() or folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        output = folder.parent / folder.name.removesuffix(JOB_SUFFIX)
        workspace = Job(output, storage_options) if is_job else Workspace(folder)
        try:
            if not workspace.is_outcores():
                continue
        except PermissionError:
            yield Leftover(folder, 0, "left for the user who owns it")
            continue
        if find_owner(folder) == "elsewhere" and folder != path:
            outcome = "left, as another host may be using it; to remove it, clean this very path"
            yield Leftover(folder, _size(workspace), outcome)
        else:
            yield _remove(workspace, storage_options, dry_run)


def _is_in_use(workspace: Workspace, storage_options: Any) -> bool:
    """A lock would tell too, but servers have none, and a shared disk's may hold on one host."""
    if isinstance(workspace, Job):
        return is_running(workspace)
    if output := workspace.read().get("output"):
        with suppress(OSError):  # The job's storage may be out of reach from here.
            return is_running(Job(locate(output, storage_options)))
    return find_owner(workspace.folder) == "alive"


def _remove(workspace: Workspace, storage_options: Any, dry_run: bool) -> Leftover:
    size = _size(workspace)
    try:
        manifest = workspace.read()
        if isinstance(workspace, Job):
            workspace.manifest = manifest
            size += _size(workspace.scratch) if workspace.scratch is not workspace else 0
        if _is_in_use(workspace, storage_options):
            return Leftover(workspace.folder, size, "in use")
        # Claiming a job also completes its move into place, which a dry run must not.
        Workspace.claim(workspace) if dry_run else workspace.claim()
        moved = "finished" in manifest and "identity" not in workspace.read()
        if not dry_run and not workspace.remove():
            raise JobStoppedError(f"{workspace.folder} stays; run this with the right to delete it")
        outcome = "would be removed" if dry_run else "moved into place" if moved else "removed"
    except OutputExistsError:
        outcome = "in use"
    except FormatError:
        outcome = "left for a newer outcore"
    finally:
        workspace.release()
    return Leftover(workspace.folder, size, outcome)


def _size(workspace: Workspace) -> int:
    return sum(stat.size for stat in workspace.folder.files().values())
