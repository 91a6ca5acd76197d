"""How the CF conventions turn an array's stored numbers into its values."""

from __future__ import annotations

import base64
import math
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from outcore.base.errors import FormatError

RANGE_NAMES = "valid_range", "valid_min", "valid_max"
CODING_NAMES = (
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "_Unsigned",
    *RANGE_NAMES,
)
# NetCDF puts these where nothing was written. Its guide says to assume none for bytes.
DEFAULT_FILLS = {
    **{"int16": 1 - 2**15, "int32": 1 - 2**31, "int64": 2 - 2**63},
    **{"uint16": 2**16 - 1, "uint32": 2**32 - 1, "uint64": 2**64 - 2},
    **dict.fromkeys(["float32", "float64"], 9.969209968386869e36),
}
_STORED_INSTEAD = "pass decode=False for the stored numbers"


class Coding:
    """The scaling and masking that an array's attributes ask for, with xarray's dtype and bits.

    xarray itself would take 130 MiB of each worker, and applies neither valid ranges nor NetCDF's
    default fill values. Plain integers stay integers, unless `as_floats` is set.
    """

    def __init__(
        self,
        label: str,
        stored: np.dtype,
        attributes: Mapping[str, Any],
        is_netcdf: bool = False,
        as_floats: bool = False,
    ) -> None:
        self.label, self.stored = label, stored
        self.attributes = {name: attributes[name] for name in CODING_NAMES if name in attributes}
        self.scale, self.offset = self._read_one("scale_factor"), self._read_one("add_offset")
        self.is_scaled = self.scale is not None or self.offset is not None
        self.read_as = self._choose_sign()
        self.low, self.high = self._read_range()
        self.fills = self._read_fills()
        is_masked = bool(self.fills) or self.low is not None or self.high is not None
        has_default = is_netcdf and "_FillValue" not in attributes and self.read_as == stored
        if has_default and stored.name in DEFAULT_FILLS:
            self.fills.append(stored.type(DEFAULT_FILLS[stored.name]))
        is_float = self.is_scaled or is_masked or (as_floats and self.fills)
        self.dtype = self._choose_floats() if is_float else self.read_as
        if stored == "int8" and str(attributes.get("dtype")) == "bool":  # This is xarray's mark.
            self.attributes["dtype"], self.dtype = (
                "bool",
                self.dtype if is_float else np.dtype(bool),
            )
        self.changes_nothing = self.dtype == stored and not (is_float or self.fills)

    def __repr__(self) -> str:
        parts = self.read_as, self.dtype, self.scale, self.offset, self.low, self.high, self.fills
        return f"Coding{parts}"

    def decode(self, stored: np.ndarray, values: np.ndarray) -> None:
        """Put the values of a block in `values`, which may be the block itself."""
        codes, missing = stored.view(self.read_as), None
        tests = [(np.less, self.low), (np.greater, self.high), *((np.equal, f) for f in self.fills)]
        for compare, number in tests:
            if number is not None and (found := compare(codes, number)).any():
                missing = found if missing is None else missing | found
        if values is not stored:
            values[...] = codes
        if missing is not None:
            if self.dtype.kind in "iu":
                raise FormatError(
                    f"{self.label} holds {self.fills[0]}, which NetCDF puts where nothing was "
                    f"written; pass decode=True for floats with NaN there, or {_STORED_INSTEAD}"
                )
            np.copyto(values, np.nan, where=missing)
        if codes.dtype.kind in "iu" and codes.itemsize == 8 and self._is_rounding(values):
            raise FormatError(
                f"{self.label} has integers from 2**53 up, which the floats that masking needs "
                f"would round; {_STORED_INSTEAD}"
            )
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset

    def _is_rounding(self, values: np.ndarray) -> bool:
        if self.dtype.kind != "f" or self.scale not in (None, 1):
            return False
        return bool((values >= 2.0**53).any() or (values <= -(2.0**53)).any())

    def _read_numbers(self, name: str) -> list[Any]:
        """Some writers give numbers as texts, or a text such as "none" for no number."""
        found, numbers = self.attributes.get(name, []), list[Any]()
        for each in found if isinstance(found, list) else np.ravel(found).flat:
            if isinstance(each, str):
                with suppress(ValueError):
                    numbers.append(int(each) if re.fullmatch(r"-?\d+", each) else float(each))
            elif isinstance(each, int | float | complex | np.number):
                numbers.append(each)
        return numbers

    def _read_one(self, name: str, count: int = 1, which: int = 0) -> Any:
        if name not in self.attributes:
            return None
        if len(numbers := self._read_numbers(name)) != count or np.iscomplexobj(numbers):
            raise FormatError(
                f"{self.label} has the {name} {self.attributes[name]!r}, where the CF conventions "
                f"call for {'one number' if count == 1 else 'two numbers'}; {_STORED_INSTEAD}"
            )
        return numbers[which]

    def _read_bounds(self) -> list[Any]:
        if "valid_range" in self.attributes:
            return [self._read_one("valid_range", 2, which) for which in (0, 1)]
        return [self._read_one("valid_min"), self._read_one("valid_max")]

    def _choose_sign(self) -> np.dtype:
        said, (low, high) = str(self.attributes.get("_Unsigned")).lower(), self._read_bounds()
        is_of_codes = not (self.is_scaled and isinstance(high, float | np.floating))
        # Classic NetCDF also marks unsigned bytes by their range.
        if self.stored == "int8" and said == "none" and (low, high) == (0, 255) and is_of_codes:
            said = "true"
        kind = {("i", "true"): "u", ("u", "false"): "i"}.get((self.stored.kind, said))
        return np.dtype(f"{kind}{self.stored.itemsize}") if kind else self.stored

    def _as_code(self, number: Any) -> Any:
        """Round a number as storing it would, and change its sign as reading does."""
        if self.stored.kind not in "iu":
            with np.errstate(over="ignore"):
                return self.stored.type(number)
        if np.iscomplexobj(number) or not float(number).is_integer():
            return number
        limits = np.iinfo(self.stored)
        if limits.min <= int(number) <= limits.max:
            return int(self.stored.type(number).view(self.read_as))
        return int(number)

    def _read_fills(self) -> list[Any]:
        numbers = [*self._read_numbers("_FillValue"), *self._read_numbers("missing_value")]
        codes = [self._as_code(each) for each in numbers if each == each]  # NaN needs no mask.
        return list(dict.fromkeys(codes)) if self.stored.kind != "b" else []

    def _read_range(self) -> tuple[Any, Any]:
        """Return the least and the greatest valid code, each None if it excludes nothing."""
        bounds, is_whole = self._read_bounds(), self.stored.kind in "iu"
        if self.stored.kind in "bc":
            return None, None
        if is_whole and self.scale and any(isinstance(b, float | np.floating) for b in bounds):
            # Floats on packed integers bound the values, as Unidata's readers take them.
            offset, scale = float(self.offset or 0), float(self.scale)
            bounds = [b if b is None else np.rint((float(b) - offset) / scale) for b in bounds]
            low, high = bounds[::-1] if scale < 0 else bounds
        else:
            low, high = (b if b is None else self._as_code(b) for b in bounds)
        if low is not None and high is not None and low > high:
            raise FormatError(
                f"{self.label} has a valid range from {low} down to {high}, which holds nothing; "
                f"{_STORED_INSTEAD}"
            )
        limits = np.iinfo(self.read_as) if is_whole else None
        least, most = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        return (
            low if low is not None and low > least else None,
            high if high is not None and high < most else None,
        )

    def _choose_floats(self) -> np.dtype:
        stored, is_whole = self.stored, self.stored.kind in "biu"
        if not self.is_scaled or stored.kind == "c":
            return np.dtype("f4" if stored.itemsize <= 2 else "f8") if is_whole else stored
        is_single = isinstance(self.scale, np.float32) and (
            self.offset is None
            or (isinstance(self.offset, np.float32) and not (is_whole and stored.itemsize == 4))
        )
        return np.dtype("f4" if is_single else "f8")


def encode_fill_value(attributes: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Return attributes for Zarr v3, where xarray wants a float's `_FillValue` in base 64."""
    encoded = dict(attributes)
    if dtype.kind == "f" and isinstance(fill := encoded.get("_FillValue"), int | float):
        encoded["_FillValue"] = base64.b64encode(struct.pack("<d", fill)).decode()
    return encoded


def decode_fill_value(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `encode_fill_value`. xarray gives a complex number as two such texts."""
    decoded, fill = dict(attributes), attributes.get("_FillValue")
    with suppress(ValueError, TypeError, struct.error):
        texts: Any = fill if isinstance(fill, list) and fill else [fill]
        parts = [struct.unpack("<d", base64.b64decode(text, validate=True))[0] for text in texts]
        decoded["_FillValue"] = parts[0] if len(parts) == 1 else complex(*parts)
    return decoded
