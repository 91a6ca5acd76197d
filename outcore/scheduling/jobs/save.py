"""Saving: a run that commits each tile, so that the same call carries on after any crash."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from outcore.base.errors import (
    BudgetError,
    FormatError,
    InputChangedError,
    InvalidArgumentError,
    JobStoppedError,
    OutputExistsError,
)
from outcore.base.regions import Coord
from outcore.base.warning import warn
from outcore.graph.core.leaves import value_of
from outcore.graph.core.node import Node
from outcore.scheduling.analyses import Analyses
from outcore.scheduling.computing import compute, guard_call
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.identity.identify import check_unchanged, digest, identify, inputs_of
from outcore.scheduling.jobs.inspecting import (
    Absent,
    Damaged,
    Done,
    Foreign,
    Found,
    Replaceable,
    inspect_output,
)
from outcore.scheduling.jobs.job import Job
from outcore.scheduling.jobs.making import TileMaker, name_tiles
from outcore.scheduling.jobs.outputs import Output, check_report_outside
from outcore.scheduling.jobs.status import is_running, keep_status
from outcore.scheduling.jobs.upkeep import suspect_tiles
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import scratch_root
from outcore.storage.files.locate import locate
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.store import METADATA, TileStore


class Notes(NamedTuple):
    """What a store records besides its elements: `write` applied to the values of `scalars`."""

    scalars: Sequence[Node] = ()
    settings: tuple[Any, ...] = ()  # This is all else that the notes depend on.
    write: Callable[..., Mapping[str, Any]] = dict


class Saving:
    """One call of `save`."""

    def __init__(
        self,
        session: Session,
        root: Node,
        output: Output,
        overwrite: bool,
        notes: Notes = Notes(),  # noqa: B008
    ) -> None:
        if overwrite not in (True, False):  # The text "no" would count as true.
            raise InvalidArgumentError(f"save: overwrite is {overwrite!r}; give True or False")
        if report := session.options.report:
            check_report_outside(locate(report), output.location)
        self.session, self.root, self.output, self.overwrite = session, root, output, overwrite
        self.graph, self.notes = [root, *notes.scalars], notes
        self.job = Job(output.location.resolve(), session.options.storage_options)
        self.maker = TileMaker(session, root, output, self.job)
        self._is_resumed = False

    def dry_run(self) -> PlanData:
        """Plan the whole job. Nothing is written beside the output."""
        with guard_call(self.session, inputs_of(self.graph)):
            return self.maker.plan()

    def run(self) -> None:
        """Make, repair or keep the output, according to what is at its path."""
        output = self.output
        self.session.is_resumable = None
        with guard_call(self.session, output=str(output.location)):
            output.check_outside(inputs_of(self.graph))
            settings = *output.settings, self.notes.settings
            self.identity = identify(self.graph, settings)
            found = self._inspect_unclaimed()
            with self._keep_if_resumable():
                with keep_status(self.job, self.session):
                    self._act_on(found or self._inspect())
                if self._is_our_folder():
                    self.job.remove()

    def _act_on(self, found: Found) -> None:
        match found:
            case Done():
                self._tell_finished()
            case Damaged(store, tiles):
                self._repair(store, tiles)
            case Absent():
                self._make()
            case Replaceable(is_unasked):
                self._make(replaces_own=is_unasked)
            case Foreign(refusal):
                raise OutputExistsError(refusal)

    def _tell_finished(self) -> None:
        title = f"{self.output.location.name} was finished already"
        with self.session.watch(Progress.without_tasks(title)):
            pass

    def _inspect_unclaimed(self) -> Done | Foreign | None:
        """Return a finding that needs no writing, or else claim the job's folder.

        Once the folder is claimed, the output is inspected anew, as another run may have ended.
        """
        if not self.job.folder.exists() and isinstance(found := self._inspect(), Done | Foreign):
            return found
        if "finished" in self.job.read() and is_running(self.job):  # There may be no lock.
            raise OutputExistsError(
                f"another running job is moving its result to {self.output.location}; wait for it"
            )
        self.job.claim()
        return None

    def _inspect(self) -> Found:
        if self.job.was_published_late:  # This call resumed that job, so its result is new.
            found = inspect_output(self.output, self.identity, False, self._find_damage)
            if isinstance(found, Done | Damaged):
                return found
        return inspect_output(self.output, self.identity, self.overwrite, self._find_damage)

    def _find_damage(self, store: TileStore) -> set[Coord]:
        suspects = suspect_tiles(store, self.job)
        return suspects - self.session.executor.find_sound_tiles(store, suspects)

    def _is_our_folder(self) -> bool:
        """Whether the folder is claimed, and holds no other job that is yet to be finished."""
        manifest = self.job.manifest
        is_ours = "identity" not in manifest or self.identity.is_recorded_in(manifest)
        return self.job.is_claimed and is_ours

    @contextmanager
    def _keep_if_resumable(self) -> Iterator[None]:
        try:
            with name_io_errors():
                yield
        except BaseException as error:
            self.session.is_resumable = False
            if self._is_our_folder():
                self._wind_up(error)
            raise
        finally:
            self.job.release()

    def _wind_up(self, error: BaseException) -> None:
        """Remove a job that holds nothing of use, and otherwise make `error` say how to go on."""
        job = self.job
        # A mistake in the call that resumes a job must not cost the work of the earlier calls.
        is_mistake = isinstance(error, InvalidArgumentError | FormatError) and not self._is_resumed
        is_final = is_mistake or getattr(error, "is_final", False)
        try:
            job.check_still_ours()
            is_needed = "damaged" in job.manifest or "finished" in job.manifest
            if not is_needed and (is_final or not job.has_tiles()):
                job.remove()
        except (OutputExistsError, JobStoppedError) as cause:
            if isinstance(error, Exception):
                raise cause from None
        except OSError:
            pass
        is_stale = isinstance(error, InputChangedError) or self.identity.untracked
        self.session.is_resumable = job.is_claimed and not is_stale
        if isinstance(error, JobStoppedError):
            error.args = (f"{error}. {self._say_how_to_resume()}",)
        elif job.is_claimed and not isinstance(error, InputChangedError):
            error.add_note(self._say_how_to_resume())

    def _say_how_to_resume(self) -> str:
        clean = shlex.join(["outcore", "clean", str(self.output.location)])
        untracked = self.identity.untracked
        effect = (
            f"to start afresh (it cannot resume, because {untracked})" if untracked else "to resume"
        )
        return f"Run the same call or command again {effect}; `{clean}` gives the job up"

    def _adopt(self, imports: Mapping[str, list[int]] | None = None) -> None:
        self._is_resumed = True  # If adopting fails, the tiles that are there must be kept.
        self.job.adopt(self.identity, self.overwrite)
        self._is_resumed = self.job.has_tiles()
        if self.session.options.scratch:
            self.job.use_scratch(scratch_root(self.session.options))
        imports = imports or self.job.manifest.get("imports")
        self.session.analyses = Analyses(self.session.options, self.job.scratch, imports)

    def _make(self, replaces_own: bool = False) -> None:
        job, maker = self.job, self.maker
        untracked = self.identity.untracked
        if untracked and (replaces_own or self.identity.is_recorded_in(job.manifest)):
            warn(f"save: {self.output.location} is computed again, because {untracked}")
        self._adopt()
        lowered = self._resume() if "tiling" in job.manifest and self._is_resumed else None
        lowered = lowered or maker.lower()
        tiles = name_tiles(self._seed(job.manifest), lowered)
        imports = self.session.analyses.imports
        job.pin(tiling=dataclasses.asdict(lowered.limits), tiles=tiles, imports=imports)
        with maker.make(lowered, tiles) as place:
            self._publish(place, lowered.limits.memory)

    def _publish(self, place: Tiles, memory: int) -> None:
        job = self.job
        origin = self.identity.record | {"id": digest(self.identity.record)}
        origin |= {name: job.manifest[name] for name in ("tiling", "imports", "salt")}
        notes = {**self._compute_notes(), "job": origin}
        self._check_inputs()
        finished = self.output.finish(place, notes, memory)
        job.publish(finished, self.output.location, self._join_group)

    def _join_group(self) -> None:
        """Check the path and its group again, since other saves may have changed them meanwhile."""
        if isinstance(found := inspect_output(self.output, self.identity, self.overwrite), Foreign):
            raise OutputExistsError(found.refusal)
        if not self.output.key:
            self.output.annotations.join(self.output.location.parent)

    def _seed(self, record: Mapping[str, Any]) -> str:
        """Return what a manifest or a store names its tiles by."""
        return digest(self.identity.record, record["salt"])

    def _compute_notes(self) -> Mapping[str, Any]:
        values = [value_of(each) for each in self.notes.scalars]
        if any(value is None for value in values):
            values = compute(
                dataclasses.replace(self.session, watchers=(), report_failure=None),
                self.notes.scalars,
            )
        return self.notes.write(*values)

    def _lower_as_before(self, record: Mapping[str, Any], tiles: str) -> Lowered:
        return self.maker.lower_pinned(record, tiles, self._seed(record))

    def _resume(self) -> Lowered | None:
        """Lower the job into its earlier tiles. If that fails, `overwrite` starts it afresh."""
        try:
            return self._lower_as_before(self.job.manifest, self.job.manifest["tiles"])
        except (BudgetError, InputChangedError):
            if not self.overwrite:
                raise
        self.job.restart(self.identity)
        self._adopt()
        return None

    def _repair(self, store: TileStore, damaged: set[Coord]) -> None:
        self._adopt(store.notes["job"]["imports"])
        self.job.update(damaged=sorted(damaged))
        lowered = self._lower_as_before(store.notes["job"], store.job)
        for coord in damaged:
            store.discard(coord)
        with self.maker.make(lowered, store.job, store):
            for coord in damaged:
                (store.location / store.name(coord)).inherit_permissions(store.location / METADATA)
            try:
                self._check_inputs()
            except InputChangedError:
                for coord in damaged:
                    store.discard(coord)
                raise

    def _check_inputs(self) -> None:
        pairs = zip(inputs_of(self.graph), self.identity.inputs, strict=True)
        rechecked = {data: mark for data, mark in pairs if not data.rereads_to_fingerprint}
        try:
            check_unchanged(rechecked)
        except InputChangedError:
            # An input that is only out of reach has spoiled no tile.
            if all(data.location.exists() for data in rechecked if data.location):
                self.job.remove()
            raise
