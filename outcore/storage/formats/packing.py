"""Noticing that an array's stored numbers are codes for its values, by the CF conventions."""

from __future__ import annotations

import base64
import struct
from collections.abc import Mapping
from contextlib import suppress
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
            "scaling or masking them. Pass decode=True for the decoded values, or "
            "decode=False to say that the stored ones are meant"
        )


def _read_numbers(value: Any) -> list[float]:
    try:
        return np.asarray(value).astype(float, casting="same_kind").ravel().tolist()
    except (ValueError, TypeError):
        return []


def encode_fill_value(attributes: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Return attributes for Zarr v3, where xarray wants a float's `_FillValue` in base 64."""
    encoded = dict(attributes)
    if dtype.kind == "f" and isinstance(fill := encoded.get("_FillValue"), int | float):
        encoded["_FillValue"] = base64.b64encode(struct.pack("<d", fill)).decode()
    return encoded


def decode_fill_value(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `encode_fill_value`."""
    decoded = dict(attributes)
    if isinstance(text := decoded.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (decoded["_FillValue"],) = struct.unpack("<d", base64.b64decode(text))
    return decoded
