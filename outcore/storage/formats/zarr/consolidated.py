"""Keeping a group's consolidated metadata true, whoever else saves into it or is killed.

That metadata is a copy of every member's. Readers trust it, so they miss a member that it lacks,
and take a new member's chunks for missing ones if it describes an old one.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from outcore.storage.files.location import PARTIAL_SUFFIX, Location
from outcore.storage.formats.zarr.nodes import ZarrNode, read_enclosing, read_node

_V3, _V2_COPY, _FIELD = "zarr.json", ".zmetadata", "consolidated_metadata"
_MOST_ROUNDS = 10


@contextmanager
def lock_groups(places: Sequence[Location]) -> Iterator[None]:
    """Keep other saves from changing the groups around `places`, if the storage has locks."""
    roots = {each.location.resolve() for place in places for each in read_enclosing(place)[-1:]}
    with ExitStack() as stack:
        for root in sorted(roots, key=str):
            stack.enter_context(root.lock_folder())
        yield


def list_consolidated(places: Sequence[Location]) -> list[str]:
    """Name the groups around `places` that have consolidated metadata."""
    return [str(group.location) for group in _list_groups(places) if _read_copy(group) is not None]


def withdraw_consolidated(places: Sequence[Location]) -> None:
    """Take the copies away while a member is replaced. Readers then list the folders instead."""
    for group in _list_groups(places):
        if _read_copy(group) is None:
            continue
        if group.version == 2:
            (group.location / _V2_COPY).remove()
        else:
            _write(group, {k: v for k, v in group.documents[_V3].items() if k != _FIELD})


def update_consolidated(places: Sequence[Location], withdrawn: Collection[str] = ()) -> None:
    """Make the copies in the groups around `places` true, and bring back those `withdrawn`."""
    for folder in (group.location for group in _list_groups(places)):
        # Without locks, an older copy may land on a newer one. So each writer looks again.
        for _ in range(_MOST_ROUNDS):
            group = read_node(folder)
            old = group and _read_copy(group)
            if group is None or (old is None and str(folder) not in withdrawn):
                break
            if (new := _copy_members(group)) == old:
                break
            with suppress(FileNotFoundError):  # Another writer took the draft for a dead one's.
                _write(group, describe_consolidated(group, new))


def describe_consolidated(group: ZarrNode, copy: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the document that holds a group's consolidated metadata."""
    copy = _copy_members(group) if copy is None else copy
    if group.version == 2:
        return {"metadata": copy, "zarr_consolidated_format": 1}
    return group.documents[_V3] | {_FIELD: _inline(copy)}


def _list_groups(places: Sequence[Location]) -> list[ZarrNode]:
    return list(
        {each.location: each for place in places for each in read_enclosing(place)}.values()
    )


def _read_copy(group: ZarrNode) -> dict[str, Any] | None:
    if group.version == 2:
        return (group.location / _V2_COPY).read_json().get("metadata")
    return (group.documents[_V3].get(_FIELD) or {}).get("metadata")


def _inline(copy: dict[str, Any]) -> dict[str, Any]:
    return {"kind": "inline", "must_understand": False, "metadata": copy}


def _copy_members(group: ZarrNode) -> dict[str, Any]:
    copy = dict(group.documents) if group.version == 2 else {}
    for key, node in _walk(group):
        if group.version == 2:
            copy |= {f"{key}/{name}": document for name, document in node.documents.items()}
        else:
            copy[key] = node.documents[_V3] | ({_FIELD: _inline({})} if node.shape is None else {})
    # zarr expects the members of one group to be listed together.
    return dict(sorted(copy.items(), key=lambda entry: (entry[0].count("/"), entry[0])))


def _walk(group: ZarrNode, prefix: str = "") -> Iterator[tuple[str, ZarrNode]]:
    for name, member in group.read_members().items():
        if member.version == group.version:
            yield prefix + name, member
            yield from _walk(member, f"{prefix}{name}/")


def _write(group: ZarrNode, document: dict[str, Any]) -> None:
    """Replace a group's file by one that has its mode, and that is on the disk already."""
    folder, name = group.location, _V3 if group.version == 3 else _V2_COPY
    content = json.dumps(document, indent=1).encode()
    if not folder.is_local:
        folder.put(name, [content])
        return
    for each in folder.children():  # A killed save may have left its draft.
        if each.startswith(f"{name}.") and each.endswith(PARTIAL_SUFFIX):
            (folder / each).remove()
    draft = folder / f"{name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    folder.put(draft.name, [content])
    draft.sync()
    draft.inherit_permissions(folder / next(iter(group.documents)))
    draft.publish(folder / name, draft, ())
