"""Noticing that an array's stored numbers are codes for its values, by the CF conventions."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from outcore.base.warning import warn

# With these values, an attribute changes nothing.
_NEUTRAL = {"scale_factor": 1, "add_offset": 0, "_FillValue": np.nan, "missing_value": np.nan}


def warn_if_packed(label: str, attributes: Mapping[str, Any]) -> None:
    """Warn if xarray would give other values than the stored ones, which outcore reads."""
    found = [
        f"{name}={', '.join(map(str, numbers))}"
        for name, neutral in _NEUTRAL.items()
        if name in attributes
        and (numbers := _read_numbers(attributes[name]))
        and not np.array_equal(numbers, [neutral] * len(numbers), equal_nan=True)
    ]
    if found:
        warn(
            f"{label} has {' and '.join(found)}, and outcore reads the stored numbers without "
            "scaling or masking them. For the decoded values, pass "
            "xarray.open_dataset(path, chunks={})[name] to oc.asarray"
        )


def _read_numbers(value: Any) -> list[float]:
    try:
        if isinstance(value, str) and value.endswith("="):  # xarray writes floats so in Zarr v3.
            return list(struct.unpack("<d", base64.b64decode(value)))
        return np.asarray(value).astype(float, casting="same_kind").ravel().tolist()
    except (ValueError, TypeError, struct.error):
        return []
