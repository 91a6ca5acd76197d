"""Joining the same variable of several files along their coordinates."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from outcore.base.errors import FormatError
from outcore.base.extras import require
from outcore.graph.core.node import Node
from outcore.storage.formats.labels import XarrayLabels
from outcore.storage.formats.packing import CODING_NAMES

_MEANING = "units", "calendar"
_ANGLE = re.compile(r"degrees?_?(north|east|N|E)?")  # CF allows all these spellings.


def combine_by_coordinates(
    arrays: Sequence[Any], names: Sequence[str]
) -> tuple[Node, XarrayLabels]:
    """Order and join lazy DataArrays as `xarray.open_mfdataset` does. `names` are their files."""
    xarray = require("xarray", "netcdf", "Opening several files")
    try:
        for array, name in zip(arrays, names, strict=True):
            _check_alike(arrays[0], array, name)
        joined = xarray.combine_by_coords(
            [array.to_dataset(name="values") for array in arrays],
            data_vars="all",
            coords="different",
            compat="equals",
            join="exact",
            combine_attrs="drop_conflicts",
        )["values"]
        for dimension, labels in joined.indexes.items():
            if not labels.is_unique:
                raise ValueError(f"{dimension} has {labels[labels.duplicated()][0]} twice")
        if joined.size != sum(each.size for each in arrays):
            raise ValueError("their coordinates do not tell them apart")
    except (ValueError, TypeError) as error:
        raise FormatError(
            f"open: {names[0]} and {len(names) - 1} more cannot be joined by their coordinates "
            f"({error}); open each, and join them with np.concatenate or np.stack"
        ) from None
    coords = joined.coords.to_dataset().coords
    return joined.data._node, XarrayLabels(coords, joined.dims, arrays[0].name, joined.attrs)


def _check_alike(first: Any, other: Any, name: str) -> None:
    def describe(each: Any) -> dict[str, object]:
        # Raw numbers that are packed differently do not mean the same, any more than other units.
        found = {key: str(each.attrs.get(key)) for key in (*_MEANING, *CODING_NAMES)}
        # Times that could be decoded have no such attributes left.
        for (name, labels), key in product(each.coords.items(), _MEANING):
            text = str(labels.attrs.get(key))
            found[f"{key} of {name}"] = "degrees" if _ANGLE.fullmatch(text) else text
        return {"variable": each.name, "dimensions": each.dims, **found}

    model = describe(first)
    for what, value in describe(other).items():
        if value != (expected := model.get(what, value)):
            raise ValueError(f"{name} has {value} as its {what}, and the first file has {expected}")
