"""A job's folder, `OUTPUT.outcore-job`: its manifest, its tiles so far, and their publication."""

from __future__ import annotations

import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from outcore.base.errors import InputChangedError, JobStoppedError, OutputExistsError
from outcore.scheduling.identity.identify import Identity, digest
from outcore.scheduling.workspace import MANIFEST, SCRATCH_PREFIX, Workspace
from outcore.storage.files.locate import locate
from outcore.storage.files.location import JOB_SUFFIX, PARTIAL_SUFFIX, ZARR_METADATA_NAMES, Location
from outcore.storage.formats.zarr.consolidated import (
    list_consolidated,
    lock_groups,
    update_consolidated,
    withdraw_consolidated,
)

TILES_PREFIX = "tiles-"


def describe_process() -> dict[str, Any]:
    """Say which process this is, and that it is alive now."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return {"host": socket.gethostname(), "pid": os.getpid(), "updated": now}


def _sign(place: Location) -> str | None:
    """Return a name for what is at `place` now, or None if nothing there is finished."""
    signature = place.signature(ZARR_METADATA_NAMES)
    return None if signature is None else digest(signature)


class Job(Workspace):
    """The unfinished work for one output. It outlives the process that started it."""

    def __init__(self, output: Location, storage_options: Any = None) -> None:
        super().__init__(output.with_suffix(JOB_SUFFIX))
        self.output, self.storage_options = output, storage_options
        self.manifest: dict[str, Any] = {}
        self._scratch: Workspace | None = None
        self.was_published_late = False  # Claiming has completed an earlier run's last step.
        self._owner: str | None = None
        self._first_occupant: str | None = None

    def claim(self) -> None:
        """Lock the folder, and complete a publication that a crash cut short."""
        if self.is_claimed:
            return
        try:
            super().claim()
            self.manifest = self.read()
            if "finished" in self.manifest:
                with lock_groups(self._list_places()):
                    self.was_published_late = self._move_into_place()
            if self.was_published_late:
                self._clear_published()
        except BaseException:
            self.release()
            raise

    def update(self, **fields: Any) -> None:
        """Record fields in the manifest."""
        self.check_still_ours()
        self.manifest |= fields
        self.write(self.manifest)

    def pin(self, **fields: Any) -> None:
        """Record fields so that they outlast a power cut. Without them, the tiles are lost."""
        self.update(**fields)
        (self.folder / MANIFEST).sync()

    def use_scratch(self, root: Location) -> None:
        """Keep intermediates below `root`, unless the job has some elsewhere already."""
        if self.scratch is self and not self.has_tiles():
            self.update(scratch=str(root / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}"))
        folder = root / self.scratch.folder.name
        if self.manifest.get("scratch") == str(folder):
            self._scratch = self._open_scratch(folder)  # The manifest omits a URL's credentials.

    @property
    def scratch(self) -> Workspace:
        """Where intermediates go: here, unless the job was started with a `scratch` option."""
        path = self.manifest.get("scratch")
        if path and self._scratch is None:
            folder = locate(path, self.storage_options)
            self._scratch = self._open_scratch(folder)
        return self._scratch or self

    def _open_scratch(self, folder: Location) -> Workspace | None:
        is_scratch = folder.name.startswith(SCRATCH_PREFIX)
        return Workspace(folder, output=str(self.output)) if is_scratch else None

    def has_tiles(self) -> bool:
        """Whether any work has been committed."""
        return any(self._list_committed())

    def count_tiles(self) -> int:
        """Count the tiles that are committed, and that have not been freed."""
        return sum("c" in n.split("/") or n.endswith(".crc") for n in self._list_committed())

    def _list_committed(self) -> Iterator[str]:
        folders = [
            each.folder / name
            for each in {self, self.scratch}
            for name in each.folder.children()
            if name.startswith((TILES_PREFIX, "import-"))
        ]
        names = (name for folder in folders for name in folder.files())
        return (name for name in names if not name.endswith((PARTIAL_SUFFIX, "/data")))

    def adopt(self, identity: Identity, overwrite: bool) -> None:
        """Carry on the job that is here if it is this one, and otherwise start afresh."""
        is_same = identity.is_recorded_in(self.manifest)
        if is_same and not identity.untracked:
            self._take_over()
        elif is_same or overwrite or "identity" not in self.manifest or not self.has_tiles():
            self.restart(identity)
        else:
            raise self.stale(identity.tell_from(self.manifest))

    def stale(self, cause: str) -> InputChangedError:
        """Return the error for unfinished work that this run cannot use."""
        what = f"the unfinished job for {self.output} cannot be resumed"
        if "damaged" in self.manifest:
            what = f"{self.output} is damaged, and cannot be repaired"
        return InputChangedError(
            f"{what}: {cause}. Pass overwrite=True (--overwrite) to start again"
        )

    def restart(self, identity: Identity) -> None:
        """Discard the work so far, and start a run of the job `identity`."""
        self._remove_scratch()
        self.clear()
        # The salt goes into the result's stamp, by which later jobs know their input. A user's
        # function may give other values in each run.
        salt = uuid.uuid4().hex if identity.functions or identity.untracked else ""
        self.manifest = identity.record | {"salt": salt}
        self._take_over()

    def _take_over(self) -> None:
        self.manifest["owner"] = self._owner = uuid.uuid4().hex
        self.manifest["adopted"] = describe_process()
        self._first_occupant = self._occupant()
        self.write(self.manifest)

    def is_still_ours(self) -> bool:
        """Whether this run has adopted the job, and no later run has taken it over."""
        return self._owner is not None and self.read().get("owner") == self._owner

    def check_still_ours(self) -> None:
        """Stop this run if its folder was removed, or if a later run has taken it over.

        Object stores and some shared disks have no locks, so there the latest run wins.
        """
        if not self._owner or (owner := self.read().get("owner")) == self._owner:
            return
        self.release()
        # A later run that has finished leaves no manifest, but it does leave a new output.
        if owner is None and self._occupant() in (None, self._first_occupant):
            raise JobStoppedError(
                f"{self.folder} was removed while the job ran, and the work so far with it; run "
                "the same call or command again to start afresh"
            )
        raise OutputExistsError(
            f"another job has taken over {self.folder}; wait for it, or use another output"
        )

    def _occupant(self) -> str | None:
        return _sign(self.output)

    def publish(self, finished: Location, named: Location, prepare: Callable[[], None]) -> None:
        """Move a finished output into place. If this is cut short, the next `claim` goes on.

        `named` is the output as the user named it. `prepare` is called while no other save can
        change the groups around it.
        """
        places = [self.output, named]
        with lock_groups(places):
            prepare()
            fields: dict[str, Any] = {"finished": finished.path[len(self.folder.path) + 1 :]}
            if named != self.output:
                fields["link"] = named.path
            if replaces := self._occupant():
                self._secure(finished)
                fields |= {"result": _sign(finished), "withdrawn": list_consolidated(places)}
            (self.pin if replaces else self.update)(replaces=replaces, **fields)
            is_moved = self._move_into_place()
        if not is_moved:
            raise OutputExistsError(f"something else was put at {self.output}; move it and rerun")
        self._clear_published()

    def _secure(self, finished: Location) -> None:
        """The old result is given up only for one that a power cut cannot take."""
        finished.sync()
        for each in (finished, *finished.parents()):
            if each.path.startswith(self.folder.path):
                each.sync_name()

    def _list_places(self) -> list[Location]:
        """The groups around a link list its target too."""
        return [self.output, *map(locate, filter(None, [self.manifest.get("link")]))]

    def _move_into_place(self) -> bool:
        """Publish the finished output, unless the path now holds what the job may not replace."""
        name, replaces = self.manifest["finished"], self.manifest["replaces"]
        if ".." in name.split("/"):
            raise OutputExistsError(f"{self.folder} has a damaged manifest; move the folder away")
        finished, places = self.folder / name, self._list_places()
        # After an exchange, it is the old result that lies here.
        is_exchanged = replaces and _sign(finished) == replaces != self.manifest.get("result")
        try:
            if not finished.exists() or is_exchanged:
                pass
            elif self._occupant() in (None, replaces):
                self._replace_output(finished, places)
            elif not finished.is_published_at(self.output, ZARR_METADATA_NAMES):
                del self.manifest["finished"]  # The tiles stay, and a rerun needs overwrite=True.
                self.write(self.manifest)
                return False
        finally:
            update_consolidated(places, self.manifest.get("withdrawn", ()))
        if replaces:
            self.output.sync_name()
        return True

    def _replace_output(self, finished: Location, places: list[Location]) -> None:
        aside = self.folder / "replaced"
        if self.output.exists():
            aside.remove()
            finished.inherit_permissions(self.output)
        if self.manifest.get("withdrawn"):
            withdraw_consolidated(places)
        finished.publish(self.output, aside, ZARR_METADATA_NAMES)

    def _clear_published(self) -> None:
        self._remove_scratch()
        with suppress(PermissionError):  # The result stands, and `remove` warns of what is left.
            self.clear()
        self.manifest, self._owner = {}, None
        self.write({})

    def _remove_scratch(self) -> None:
        if self.scratch is not self and self.scratch.folder.exists():
            self.scratch.claim()
            self.scratch.remove()
        self._scratch = None

    def remove(self) -> bool:
        if self.is_claimed:
            self.check_still_ours()
            self._remove_scratch()
        return super().remove()

    def release(self) -> None:
        if self._scratch is not None:
            self._scratch.release()
        self._owner = None
        super().release()
