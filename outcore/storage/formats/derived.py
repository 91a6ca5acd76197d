"""Sources whose values follow, block by block, from what another source stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError
from outcore.base.extras import require
from outcore.base.regions import Region, Shape, band, boxes, extent, index, whole
from outcore.base.units import MiB
from outcore.storage.source import Source

# These are the attributes by which the CF conventions turn stored numbers into values.
CODING = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype"
_DECODED_AT_ONCE = 2**17


class Derived(Source):
    """A view of `stored`, which is the same input as far as jobs and messages go."""

    def __init__(self, stored: Source) -> None:
        self.stored, self.label, self.location = stored, stored.label, stored.location
        self.shape, self.dtype = stored.shape, stored.dtype

    @property
    def doubt(self) -> str | None:  # type: ignore[override]
        return self.stored.doubt

    def fingerprint(self) -> str:
        return repr((type(self).__name__, self.stored.fingerprint()))


class Transposed(Derived):
    """An array whose axes are stored in reverse order."""

    def __init__(self, stored: Source) -> None:
        super().__init__(stored)
        self.shape = stored.shape[::-1]

    @property
    def grain(self) -> Shape:
        return self.stored.grain[::-1]

    @property
    def overhead(self) -> int:
        return self.stored.overhead

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        return self.stored.read(region[::-1], None if out is None else out.T).T


class Decoded(Derived):
    """An array that xarray scales and masks. Times stay the numbers that are stored."""

    libraries = ("xarray",)

    def __init__(self, stored: Source, attributes: Mapping[str, Any]) -> None:
        super().__init__(stored)
        require("xarray", "netcdf", f"Decoding {stored.label}")
        self.coding = {name: attributes[name] for name in CODING if name in attributes}
        if self.coding.get("dtype") != "bool":  # xarray marks the booleans that it stores as bytes.
            self.coding.pop("dtype", None)
        try:
            self.dtype = as_dtype(self._decode(np.zeros(1, stored.dtype)).dtype, self.label)
        except (TypeError, ValueError) as error:
            raise FormatError(
                f"{self.label} cannot be decoded with {self.coding} ({error}); pass decode=False "
                "for the stored numbers"
            ) from None

    def fingerprint(self) -> str:
        return repr((super().fingerprint(), self.coding))

    @property
    def grain(self) -> Shape:
        return self.stored.grain

    @property
    def overhead(self) -> int:
        # Masking and scaling hold up to four arrays of doubles for each piece.
        return self.stored.overhead + self._band_size * self.stored.dtype.itemsize + 4 * MiB

    @property
    def _band_size(self) -> int:
        return int(np.prod(self._band))

    @property
    def _band(self) -> Shape:
        return band(self.shape, 8 * _DECODED_AT_ONCE, self.stored.grain)

    def fetched_bytes(self, region: Region) -> int:
        return self.stored.fetched_bytes(region)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            out = np.empty(extent(region), self.dtype)
        is_small = np.prod(extent(region)) <= self._band_size
        for part in [region] if is_small else boxes(region, self._band):
            codes, values = self.stored.read(part), out[index(part, region)]
            for piece in boxes(whole(codes.shape), band(codes.shape, _DECODED_AT_ONCE)):
                values[index(piece)] = self._decode(codes[index(piece)])
        return out

    def _decode(self, codes: np.ndarray) -> np.ndarray:
        import xarray

        axes = [f"axis_{at}" for at in range(codes.ndim)]
        stored = xarray.Dataset({"values": (axes, codes, dict(self.coding))})
        decoded = xarray.decode_cf(stored, decode_times=False, decode_timedelta=False)
        return decoded.variables["values"].values
