"""Whether the program that wrote a Zarr group could still read it with an output inside."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from outcore.base.regions import Shape
from outcore.storage.files.location import Location
from outcore.storage.formats.zarr.nodes import ZarrNode, find_index, read_enclosing, read_node

# The tables whose rows the leading axes of each part of an AnnData must match.
_ANNDATA_AXES = {
    "X": ("obs", "var"),
    "layers": ("obs", "var"),
    "obsm": ("obs",),
    "obsp": ("obs", "obs"),
    "varm": ("var",),
    "varp": ("var", "var"),
    "raw/X": ("obs", "raw/var"),
    "uns": (),
}
_MATRICES = "X", "raw/X"


class Appearance(Enum):
    """What other programs see in an output."""

    ARRAY = auto()  # It is a Zarr v3 array of its values.
    VERSION_2 = auto()  # It is the same in Zarr v2.
    BYTES = auto()  # It is a Zarr v3 array that only outcore can decode.
    GROUP = auto()  # It is a Zarr v3 group around an array of its values.
    CSR = auto()  # It is AnnData's sparse matrix, in its group's version of Zarr.
    FILE = auto()  # It is not Zarr at all.


def find_conflict(
    location: Location, appearance: Appearance, shape: Shape, dims: Sequence[str]
) -> str | None:
    """Say why an output at `location` would spoil another program's group, if it would."""
    groups, old = read_enclosing(location), read_node(location)
    if not groups or (appearance is Appearance.FILE and old is None):
        return None
    parent = groups[0]
    if parent.is_tensor:
        return f"it is inside the array {parent.location}"
    members = parent.read_members()
    foreign = [each for each in members.values() if each.is_tensor and not each.is_outcores]
    is_labelled = any(not name.startswith("dim_") for name in dims)
    if not (foreign or is_labelled or any(each.version == 2 or each.encoding for each in groups)):
        return None
    reader = f"the programs that read the group {parent.location}"
    if parent.location != location.parent:
        return f"{reader} would not find it, as {location.parent} is not a group"
    if appearance is Appearance.FILE:
        return f"{reader} expect Zarr there"
    if appearance is Appearance.BYTES:
        return (
            f"{reader} cannot decode outcore's sparse or bfloat16 stores (they can read a dense "
            'float32 tensor, and AnnData can read format="anndata")'
        )
    if parent.version == 2 and appearance not in (Appearance.CSR, Appearance.VERSION_2):
        return f"{reader} expect Zarr v2, in which outcore writes only plain arrays, with no key"
    is_anndata = any(each.encoding == "anndata" for each in groups)
    if not is_anndata and (is_labelled or any(each.dimensions for each in foreign)):
        is_array = appearance in (Appearance.ARRAY, Appearance.VERSION_2)
        return _find_xarray_conflict(
            old, members, dict(zip(dims, shape, strict=True)) if is_array else {}
        )
    return _find_anndata_conflict(location, groups, appearance, shape)


def _find_xarray_conflict(
    old: ZarrNode | None, members: dict[str, ZarrNode], sizes: dict[str, int]
) -> str | None:
    if old and old.dimensions and not old.is_outcores and old.dimensions != list(sizes):
        return (
            f"xarray knows that array by the dimensions {old.dimensions}, which would be lost "
            "unless they are given as dims="
        )
    for name, member in members.items():
        for dimension, size in zip(member.dimensions, member.shape or (), strict=False):
            if sizes.get(dimension, size) != size and (not old or member.location != old.location):
                return (
                    f"xarray could not open the group, as {dimension} has the size {size} in "
                    f"{name} and {sizes[dimension]} in this tensor"
                )
    return None


def _find_anndata_conflict(
    location: Location, groups: list[ZarrNode], appearance: Appearance, shape: Shape
) -> str | None:
    if groups[0].encoding not in (None, "anndata", "dict", "raw"):
        return f"it is inside AnnData's {groups[0].encoding} {groups[0].location}"
    root, part = _find_anndata_part(location, groups)
    if root is None:
        return None
    if part not in _ANNDATA_AXES or (appearance is Appearance.GROUP and part != "uns"):
        return "AnnData keeps tensors at X, or directly below layers, obsm, obsp, varm, varp or uns"
    if part in _MATRICES and len(shape) != 2:
        return f"AnnData needs a matrix there, and the shape is {shape}"
    wanted = tuple(_count_rows(root / table) for table in _ANNDATA_AXES[part])
    if None not in wanted and shape[: len(wanted)] != wanted:
        return f"AnnData needs a shape that starts with {wanted} there, and this one is {shape}"
    return None


def _find_anndata_part(location: Location, groups: list[ZarrNode]) -> tuple[Location | None, str]:
    """Return the AnnData that holds `location`, if any does, and which part of it that is in."""
    root = next((each.location for each in groups if each.encoding == "anndata"), None)
    key = location.path[len(root.path) + 1 :] if root else ""
    return root, key if key in _MATRICES else key.partition("/")[0] if "/" in key else ""


def list_anndata_tables(location: Location) -> list[Location]:
    """List the tables that name the leading axes of an array at `location` in an AnnData."""
    root, part = _find_anndata_part(location, read_enclosing(location))
    return [root / table for table in _ANNDATA_AXES.get(part, ())] if root else []


def _count_rows(table: Location) -> int | None:
    index = find_index(table)
    return index.shape[0] if index and index.shape else None
