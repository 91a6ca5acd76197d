"""Saving: a run that commits each tile, so that the same call carries on after any crash."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from outcore.base.errors import (
    BudgetError,
    FormatError,
    InputChangedError,
    InvalidArgumentError,
    JobStoppedError,
    NotPositiveDefiniteError,
    OutputExistsError,
)
from outcore.base.regions import Coord
from outcore.base.version import __version__
from outcore.graph.core.leaves import value_of
from outcore.graph.core.lowering import TaskLimits, TaskTooLargeError
from outcore.graph.core.node import Node, Stage
from outcore.scheduling.computing import compute, guarded, lower_for_storing, title_of
from outcore.scheduling.disks import check_disks, name_io_errors
from outcore.scheduling.jobs.identity import check_unchanged, digest, identify, inputs_of
from outcore.scheduling.jobs.job import TILES_PREFIX, Job
from outcore.scheduling.jobs.outputs import Output
from outcore.scheduling.jobs.overwriting import check_outside, check_report_outside, own_result
from outcore.scheduling.jobs.upkeep import suspect_tiles
from outcore.scheduling.planning.fit import Lowered, fit_to_budget, refusal
from outcore.scheduling.planning.placement import place_stages
from outcore.scheduling.planning.schedule import Schedule
from outcore.scheduling.planning.summary import PlanData, summarize
from outcore.scheduling.session import Prepared, Session
from outcore.scheduling.workspace import Workspace, scratch_root
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location
from outcore.storage.formats.dask import DaskArray, DaskEntries
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Tiles
from outcore.storage.tiles.store import TileStore


class Notes(NamedTuple):
    """What a store records besides its elements: `write` applied to the values of `scalars`."""

    scalars: Sequence[Node] = ()
    settings: tuple[Any, ...] = ()  # all else that they depend on
    write: Callable[..., Mapping[str, Any]] = dict


class Saving:
    def __init__(
        self,
        session: Session,
        root: Node,
        output: Output,
        overwrite: bool,
        notes: Notes = Notes(),  # noqa: B008
    ) -> None:
        if overwrite not in (True, False):  # "no" would count as true
            raise InvalidArgumentError(f"save: overwrite is {overwrite!r}; give True or False")
        if report := session.options.report:
            check_report_outside(locate(report), output.location)
        self.session, self.root, self.output, self.overwrite = session, root, output, overwrite
        self.graph, self.notes = [root, *notes.scalars], notes
        self.job = Job(output.location.resolve(), session.options.storage_options)
        self._is_resumed = False

    def dry_run(self) -> PlanData:
        """The plan for the whole job. Nothing is written beside the output."""
        with guarded(self.session, self.graph):
            lowered = self._lowered(self.session.scratch, None)
            places = self._places(lowered, "plan", None)
            schedule = Schedule(places, lowered.results)
            plan = summarize(schedule, lowered, self.session.budget, {})
            check_disks(plan, places.values())
            return plan

    def run(self) -> None:
        with guarded(self.session, []):
            check_outside(inputs_of(self.graph), self.output.location)
            self.identity = identify(
                self.graph, (self.output.format, self.output.key, self.notes.settings)
            )
            self.id = digest(self.identity)
            is_finished = not self.job.folder.exists() and self._what_is_left() == set()
            if is_finished or not self._complete():
                self.session.skip(f"{self.output.location.name} was finished already")

    def _complete(self) -> bool:
        """Make or mend the output, and say whether it needed either."""
        self.job.claim()
        with self._kept_if_resumable():
            damaged = self._what_is_left()
            if damaged is None:
                self._make()
            elif damaged:
                self._mend(damaged)
            elif self.job.manifest.get("identity", self.identity) != self.identity:
                return False  # another job, unfinished, is to replace this one's output
            self.job.remove()
        return damaged != set()

    def _what_is_left(self) -> set[Coord] | None:
        """The damaged tiles of this job's finished output, or None if there is no such output."""
        result = own_result(self.output, self.identity, self.overwrite)
        if isinstance(result, bool):
            return set() if result else None
        suspects = suspect_tiles(result, self.job)
        return suspects - self.session.sound_tiles(result, suspects)

    @contextmanager
    def _kept_if_resumable(self) -> Iterator[None]:
        try:
            with name_io_errors():
                yield
        except BaseException as error:
            if self.job.manifest.get("identity", self.identity) == self.identity:
                self._wind_up(error)
            raise
        finally:
            self.job.release()

    def _wind_up(self, error: BaseException) -> None:
        """Remove a job that holds nothing of use, and otherwise make `error` say how to go on."""
        job = self.job
        # A mistake in the call that resumes a job must not cost the work of the earlier calls.
        final = NotPositiveDefiniteError if self._is_resumed else InvalidArgumentError | FormatError
        try:
            job.check_still_ours()
            if "damaged" not in job.manifest and (isinstance(error, final) or not job.has_tiles()):
                job.remove()
        except OutputExistsError as cause:
            if isinstance(error, Exception):
                raise cause from None
        except OSError:
            pass
        if isinstance(error, JobStoppedError):
            error.args = (f"{error}. {self._how_to_resume()}",)
        elif job.is_claimed and not isinstance(error, InputChangedError):
            error.add_note(self._how_to_resume())

    def _how_to_resume(self) -> str:
        clean = shlex.join(["outcore", "clean", str(self.output.location)])
        return f"Run the same call or command again to resume; `{clean}` gives the job up"

    def _adopt(self) -> None:
        self._is_resumed = True  # until it is known not to be
        self.job.adopt(self.identity, self.overwrite)
        self._is_resumed = self.job.has_tiles()
        if self.session.options.scratch:
            self.job.use_scratch(scratch_root(self.session.options))

    def _make(self) -> None:
        job = self.job
        self._adopt()
        lowered = self._resumed() if "tiling" in job.manifest and self._is_resumed else None
        lowered = lowered or self._lowered(job.scratch, None)
        tiles = _tiles_id(self.id, lowered)
        job.pin(tiling=dataclasses.asdict(lowered.limits), tiles=tiles)
        place = self._execute(lowered, self._places(lowered, tiles, None), None)
        origin = {"id": self.id, "identity": self.identity, "tiling": job.manifest["tiling"]}
        notes = {**self._notes(), "job": origin | {"outcore": __version__}}
        self._check_inputs()
        finished = self.output.finish(place, notes, lowered.limits.memory)
        own_result(self.output, self.identity, self.overwrite)  # it may be taken by now
        job.publish(finished)

    def _notes(self) -> Mapping[str, Any]:
        values = [value_of(each) for each in self.notes.scalars]
        if any(value is None for value in values):
            values = compute(dataclasses.replace(self.session, watchers=()), self.notes.scalars)
        return self.notes.write(*values)

    def _resumed(self) -> Lowered | None:
        try:
            return self._pinned(self.job.manifest["tiling"], self.job.manifest["tiles"])
        except (BudgetError, InputChangedError):
            if not self.overwrite:
                raise
        self.job.restart(self.identity)
        self._adopt()
        return None

    def _pinned(self, tiling: Mapping[str, Any], tiles: str) -> Lowered:
        budget, lowered = self.session.budget, self._lowered(self.job.scratch, TaskLimits(**tiling))
        if not lowered.concurrency(budget):
            what = f"resuming {self.output.location} with the tiles that it was started with"
            error = refusal(what, lowered.task_bytes + lowered.reserved, lowered.compiled, budget)
            raise BudgetError(f"{error}, or pass overwrite=True (--overwrite) to start again")
        if _tiles_id(self.id, lowered) != tiles:
            raise self.job.stale("this outcore would cut it into other tiles")
        return lowered

    def _mend(self, damaged: set[Coord]) -> None:
        store = metadata.open_store(self.output.array)
        assert store is not None
        self._adopt()
        self.job.update(damaged=sorted(damaged))
        try:
            lowered = self._pinned(store.notes["job"]["tiling"], store.job)
        except (BudgetError, InputChangedError):
            if not self.overwrite:
                raise
            self._make()
            return
        for coord in damaged:
            store.discard(coord)
        self._execute(lowered, self._places(lowered, store.job, store), store)
        try:
            self._check_inputs()
        except InputChangedError:
            for coord in damaged:
                store.discard(coord)
            raise

    def _check_inputs(self) -> None:
        pairs = zip(inputs_of(self.graph), self.identity["inputs"], strict=True)
        # A Dask array was read once, at the start; hashing it again would compute it again.
        rechecked = [pair for pair in pairs if not isinstance(pair[0], DaskArray | DaskEntries)]
        try:
            check_unchanged([data for data, _ in rechecked], [mark for _, mark in rechecked])
        except InputChangedError:
            # An input that is only out of reach has spoiled no tile.
            if all(data.location.exists() for data, _ in rechecked if data.location):
                self.job.remove()
            raise

    def _lowered(self, imports: Workspace, pinned: TaskLimits | None) -> Lowered:
        session, outputs = self.session, [self.root]
        lower = partial(lower_for_storing, session, outputs, imports, self.output.stage)
        if pinned is None:
            return fit_to_budget(outputs, lower, session.budget, session.options, portable=True)
        try:
            return lower(pinned)
        except TaskTooLargeError as error:
            raise refusal(error.what, error.task_bytes, True, session.budget) from None

    def _places(self, lowered: Lowered, tiles: str, result: Tiles | None) -> dict[Stage, Tiles]:
        positions = {stage: position for position, stage in enumerate(lowered.stages)}
        scratch: Location = self.job.scratch.folder

        def store(stage: Stage) -> Tiles:
            # A task left over from another job finds its own folder gone, and cannot write here.
            name = f"{TILES_PREFIX}{tiles}/{positions[stage]}-{stage.name}"
            if stage is lowered.results[0]:
                return result or self.output.place(self.job.folder / name, stage, tiles)
            return metadata.new_store(scratch / name, stage.layout, f"{tiles}/{positions[stage]}")

        return place_stages(lowered, self.session.budget, (), store)

    def _execute(
        self, lowered: Lowered, places: dict[Stage, Tiles], checked: TileStore | None
    ) -> Tiles:
        done, retired = {}, [stage for stage, place in places.items() if place.is_retired()]
        for stage, place in places.items():
            if stage in retired:
                place.retire()  # it may have been cut short
            elif committed := place.committed():
                sound = (
                    committed if place is checked else self.session.sound_tiles(place, committed)
                )
                for coord in committed - sound:
                    place.discard(coord)
                done[stage] = sound
        schedule = Schedule(places, lowered.results, done, retired)
        plan = summarize(schedule, lowered, self.session.budget, {})
        title = f"{title_of(plan)} to {self.output.location.name}"
        workspaces = list({self.job, self.job.scratch})
        self.session.execute(title, Prepared(lowered, schedule, plan, retired), workspaces)
        result = places[lowered.results[0]]
        if missing := lowered.results[0].tile_count - len(result.committed()):
            raise JobStoppedError(
                f"{missing} tiles that tasks wrote are not in {result.label}; check that every "
                "worker shares that storage, and that nothing else removes files there"
            )
        return result


def _tiles_id(job: str, lowered: Lowered) -> str:
    """A name for the tiles that one job gives under one tiling."""
    grids = [(s.name, s.dtype.name, s.layout.grid.starts, s.shape) for s in lowered.stages]
    return digest(job, dataclasses.astuple(lowered.limits), grids)
