"""A job's folder, `OUTPUT.outcore-job`: its manifest, its tiles so far, and their publication."""

from __future__ import annotations

import os
from typing import Any

from outcore.base.errors import InputChangedError, OutputExistsError
from outcore.base.version import __version__
from outcore.scheduling.identity import Identity, what_changed
from outcore.scheduling.workspace import JOB_SUFFIX, SCRATCH_PREFIX, Workspace
from outcore.storage.location import PARTIAL_SUFFIX, LocalLocation, Location, RemoteLocation, locate
from outcore.storage.tile_store import METADATA

TILES_PREFIX = "tiles-"


class Job(Workspace):
    def __init__(self, output: Location, storage_options: Any = None) -> None:
        super().__init__(output.suffixed(JOB_SUFFIX))
        self.output, self.storage_options = output, storage_options
        self.manifest: dict[str, Any] = {}
        self._scratch: Workspace | None = None

    def claim(self) -> None:
        if not self.is_claimed:
            super().claim()
            self.manifest = self.read()
            if "finished" in self.manifest:
                self._move_into_place()

    def update(self, **fields: Any) -> None:
        self.manifest |= fields
        self.write(self.manifest)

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
        self.manifest = {}
        self.update(outcore=__version__, identity=identity)

    def check_still_ours(self) -> None:
        if self.read().get("identity") != self.manifest["identity"]:
            self.release()
            raise OutputExistsError(f"another job has taken over {self.output}; use another output")

    def publish(self, finished: Location) -> None:
        """Move a finished output into place. If this is cut short, the next `claim` goes on."""
        self.check_still_ours()
        if isinstance(finished, LocalLocation) and self.output.exists():
            finished.sync()  # the old result is given up only for one that is on the disk
        self.update(finished=finished.path[len(self.folder.path) + 1 :])
        self._move_into_place()

    def _move_into_place(self) -> None:
        name = self.manifest["finished"]
        finished, output = self.folder / name, self.output
        if ".." in name.split("/"):
            raise OutputExistsError(f"{self.folder} has a damaged manifest; remove the folder")
        if isinstance(finished, RemoteLocation):
            assert isinstance(output, RemoteLocation)
            _copy_store(finished, output)
        elif finished.exists():
            if output.exists() and (output.is_folder() or finished.is_folder()):
                (self.folder / "replaced").remove()
                os.rename(output.path, (self.folder / "replaced").path)
            os.replace(finished.path, output.path)
        self._remove_scratch()
        self.manifest = {}
        self.write({})
        self.clear()

    def _remove_scratch(self) -> None:
        if self.scratch is not self and self.scratch.folder.exists():
            self.scratch.claim()
            self.scratch.remove()
        self._scratch = None

    def remove(self) -> None:
        if self.is_claimed:
            self._remove_scratch()
        super().remove()

    def release(self) -> None:
        if self._scratch is not None:
            self._scratch.release()
        super().release()


def _copy_store(finished: RemoteLocation, output: RemoteLocation) -> None:
    """An object store cannot rename, so metadata, which marks a store finished, is copied last."""
    names = list(finished.files())
    documents = sorted((n for n in names if n.endswith(METADATA)), key=len, reverse=True)
    if not documents:
        return
    for name in output.files():
        if name.endswith(METADATA):
            (output / name).remove()
    output.remove()
    finished.copy_to(output, [name for name in names if not name.endswith(METADATA)])
    for name in documents:
        finished.copy_to(output, [name])
