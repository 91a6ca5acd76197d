"""A job's folder, `OUTPUT.outcore-job`: its manifest, its tiles so far, and their publication."""

from __future__ import annotations

import uuid
from typing import Any

from outcore.base.errors import InputChangedError, OutputExistsError
from outcore.base.version import __version__
from outcore.scheduling.jobs.identity import Identity, what_changed
from outcore.scheduling.jobs.publishing import move_into_place, occupant
from outcore.scheduling.workspace import MANIFEST, SCRATCH_PREFIX, Workspace
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.locate import locate
from outcore.storage.files.location import JOB_SUFFIX, PARTIAL_SUFFIX, Location

TILES_PREFIX = "tiles-"


class Job(Workspace):
    def __init__(self, output: Location, storage_options: Any = None) -> None:
        super().__init__(output.with_suffix(JOB_SUFFIX))
        self.output, self.storage_options = output, storage_options
        self.manifest: dict[str, Any] = {}
        self._scratch: Workspace | None = None
        self._owner: str | None = None

    def claim(self) -> None:
        if self.is_claimed:
            return
        try:
            super().claim()
            self.manifest = self.read()
            if "finished" in self.manifest:
                self._move_into_place()
        except BaseException:
            self.release()
            raise

    def update(self, **fields: Any) -> None:
        self.check_still_ours()
        self.manifest |= fields
        self.write(self.manifest)

    def pin(self, **fields: Any) -> None:
        """Update the manifest so that it outlasts a power cut: without it, the tiles are lost."""
        self.update(**fields)
        if isinstance(self.folder, LocalLocation):
            (self.folder / MANIFEST).sync()

    def use_scratch(self, root: Location) -> None:
        """Keep intermediates below `root`, unless the job has some elsewhere already."""
        if self.scratch is self and not self.has_tiles():
            self.update(scratch=str(root / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}"))
        folder = root / self.scratch.folder.name
        if self.manifest.get("scratch") == str(folder):
            self._scratch = Workspace(folder)  # the manifest omits any credentials in the URL

    @property
    def scratch(self) -> Workspace:
        """Where intermediates go: here, unless the job was started with a `scratch` option."""
        path = self.manifest.get("scratch")
        if path and self._scratch is None:
            folder = locate(path, self.storage_options)
            self._scratch = Workspace(folder) if folder.name.startswith(SCRATCH_PREFIX) else None
        return self._scratch or self

    def has_tiles(self) -> bool:
        folders = [
            each.folder / name
            for each in {self, self.scratch}
            for name in each.folder.children()
            if name.startswith((TILES_PREFIX, "import-"))
        ]
        names = (name for folder in folders for name in folder.files())
        return any(not name.endswith((PARTIAL_SUFFIX, "/data")) for name in names)

    def adopt(self, identity: Identity, overwrite: bool) -> None:
        """Carry on the job that is here if it is this one, and otherwise start afresh."""
        old = self.manifest
        if old.get("identity") == identity and old.get("outcore") == __version__:
            self._take_over()
            return
        if "identity" in old and not overwrite and self.has_tiles():
            upgraded = f"it was started by outcore {old.get('outcore')}"
            same = old["identity"] == identity
            raise self.stale(upgraded if same else what_changed(old["identity"], identity))
        self.restart(identity)

    def stale(self, cause: str) -> InputChangedError:
        return InputChangedError(
            f"the unfinished job for {self.output} cannot be resumed: {cause}. Pass "
            "overwrite=True (--overwrite) to start again"
        )

    def restart(self, identity: Identity) -> None:
        self._remove_scratch()
        self.clear()
        self.manifest = {"outcore": __version__, "identity": identity}
        self._take_over()

    def _take_over(self) -> None:
        self.manifest["owner"] = self._owner = uuid.uuid4().hex
        self.write(self.manifest)

    def check_still_ours(self) -> None:
        """An object store has no locks, so there the latest run wins and earlier ones stop."""
        if self._owner and self.read().get("owner") != self._owner:
            self.release()
            raise OutputExistsError(
                f"another job, or `outcore clean`, has taken over {self.folder}; wait for it, or "
                "use another output"
            )

    def publish(self, finished: Location) -> None:
        """Move a finished output into place. If this is cut short, the next `claim` goes on."""
        replaces = occupant(self.output)
        if isinstance(finished, LocalLocation) and replaces:
            finished.sync()  # the old result is given up only for one that is on the disk
        record = self.pin if replaces else self.update
        record(finished=finished.path[len(self.folder.path) + 1 :], replaces=replaces)
        if not self._move_into_place():
            raise OutputExistsError(f"something else was put at {self.output}; move it and rerun")

    def _move_into_place(self) -> bool:
        name, old = self.manifest["finished"], self.folder / "replaced"
        if ".." in name.split("/"):
            raise OutputExistsError(f"{self.folder} has a damaged manifest; remove the folder")
        if self.output.exists():
            old.remove()
        if not move_into_place(self.folder / name, self.output, self.manifest["replaces"], old):
            del self.manifest["finished"]  # the tiles stay, and a rerun needs overwrite=True
            self.write(self.manifest)
            return False
        self._remove_scratch()
        self.manifest, self._owner = {}, None
        self.write({})
        self.clear()
        return True

    def _remove_scratch(self) -> None:
        if self.scratch is not self and self.scratch.folder.exists():
            self.scratch.claim()
            self.scratch.remove()
        self._scratch = None

    def remove(self) -> None:
        if self.is_claimed:
            self.check_still_ours()
            self._remove_scratch()
        super().remove()

    def release(self) -> None:
        if self._scratch is not None:
            self._scratch.release()
        self._owner = None
        super().release()
