"""Finding out what is at a job's output path, and whether the job may write there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from outcore.base.errors import FormatError, IntegrityError
from outcore.base.regions import Coord
from outcore.scheduling.identity.identify import Identity, digest
from outcore.scheduling.jobs.outputs import Output
from outcore.storage.files.location import ZARR_METADATA_NAMES
from outcore.storage.formats.anndata.tables import list_unreplaced
from outcore.storage.formats.weights.model_folder import FolderWriter
from outcore.storage.formats.zarr.joining import Appearance, find_conflict
from outcore.storage.formats.zarr.nodes import read_node
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import TileStore


@dataclass(frozen=True)
class Absent:
    """Nothing is there."""


@dataclass(frozen=True)
class Done:
    """This job's result is there, and is sound."""


@dataclass(frozen=True)
class Damaged:
    """This job's store is there, but some of its tiles must be made again."""

    store: TileStore
    tiles: set[Coord]


@dataclass(frozen=True)
class Replaceable:
    """What is there may go: `overwrite` gives it up, or it is this job's own and may be stale."""

    is_unasked: bool


@dataclass(frozen=True)
class Foreign:
    """The path belongs to something that the job must not touch."""

    refusal: str


Found = Absent | Done | Damaged | Replaceable | Foreign


def inspect_output(
    output: Output,
    identity: Identity,
    overwrite: bool,
    find_damage: Callable[[TileStore], set[Coord]] = lambda store: set(),
) -> Found:
    """Say what is at the output's path. Nothing is changed."""
    location = output.location.resolve()
    is_absent = not location.exists() or location.is_empty_folder()
    store, cause = None, ""
    try:
        if not is_absent and location.is_folder():
            store = metadata.open_store(output.array)
    except (IntegrityError, FormatError) as error:
        cause = f" ({error})"
    origin = store.notes.get("job") if store else None
    if origin:
        is_own, version = identity.is_recorded_in(origin), origin["outcore"]
        cause = "" if is_own else f" ({identity.tell_from(origin)})"
    else:
        version, is_own = output.read_mark(digest(identity.record))
    if is_own and not overwrite and not identity.untracked:
        damaged = find_damage(store) if store else set()
        return Damaged(store, damaged) if store and damaged else Done()

    # These come before any talk of overwrite=True, which must never be advised in vain.
    for path in dict.fromkeys([location, output.location]):  # A link may be a group's member too.
        if conflict := find_conflict(
            path, output.writer.appearance(output), output.shape, output.dims
        ):
            return Foreign(f"{output.location} is not written, as {conflict}; use another path")
    if is_absent:
        return Absent()
    if obstacle := _find_obstacle(output):
        return Foreign(f"{output.location} {obstacle}")
    if is_own or overwrite:
        return Replaceable(is_own and not overwrite)
    if version not in (None, identity.version):
        return Foreign(
            f"{output.location} was made by another version of outcore ({version}), so it may "
            "differ from this one's result; oc.open reads it as it is, and overwrite=True "
            "(--overwrite) makes it again"
        )
    if not cause and (node := read_node(location)) and not node.is_tensor:
        cause = f" (it is a group that holds {', '.join(node.read_members()) or 'nothing'})"
    return Foreign(
        f"{output.location} exists and is not this job's result{cause}; pass overwrite=True "
        "(--overwrite) to replace it, or use another path"
    )


def _find_obstacle(output: Output) -> str | None:
    """Say why not even overwrite=True may replace what is at the output's path, if it may not."""
    location = output.location
    if location.is_special():
        return "is not a regular file; use another path"
    if isinstance(output.writer, FolderWriter):
        return output.writer.find_obstacle(location)
    if not location.is_folder():
        return _find_file_obstacle(output)
    if not set(location.children()) & set(ZARR_METADATA_NAMES):
        return (
            "is a folder that holds no Zarr metadata, so outcore will not replace it; use "
            "another path"
        )
    node, appearance = read_node(location), output.writer.appearance(output)
    if appearance is Appearance.FILE and node and node.is_tensor and not node.is_outcores:
        return f"is Zarr, and its readers could not open {output.format.name}; use another path"
    if node is None or node.is_tensor:
        return None
    if output.annotations.is_anndata and node.encoding == "anndata":
        if lost := list_unreplaced(node, output.annotations):
            return (
                f"is an AnnData, and a new one would lose its {', '.join(lost)}; to replace only "
                f"the matrix, save to {location / 'X'} without obs= and var=. Otherwise use "
                "another path, or delete this one first"
            )
        return None
    if output.key and node.is_saved_around(output.key):
        return None
    members = node.read_members()
    others = [n for n in location.children() if n != output.key and (location / n).is_folder()]
    if output.key and (others or node.attributes):
        return (
            f"also holds {others[0] if others else 'attributes'}, and saving with key= replaces "
            f"the whole group; to add to the group, save to {output.array} without key="
        )
    is_like_for_like = appearance is Appearance.GROUP
    lost = [
        name
        for name, member in members.items()
        if not member.is_outcores and not (is_like_for_like and member.is_tensor)
    ]
    if lost:
        return (
            f"is another program's group, and replacing it would lose {', '.join(lost[:8])}; save "
            "to a path inside it, or use another path"
        )
    return None


def _find_file_obstacle(output: Output) -> str | None:
    """No program that wrote a file would read the folder that took its place."""
    location = output.location
    suffix = PurePosixPath(location.name.lower()).suffix.removesuffix(".zarr")
    if output.writer.appearance(output) is not Appearance.FILE and suffix and location.stat().size:
        return (
            f"is a {suffix} file, which its readers could not open if outcore wrote "
            f"{output.format.name} there; use another path"
        )
    return None
