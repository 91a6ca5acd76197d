"""Sources whose values follow, block by block, from what another source stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError
from outcore.base.extras import require
from outcore.base.regions import Region, Shape, band, boxes, extent, index
from outcore.storage.source import Source

# These are the attributes by which the CF conventions turn stored numbers into values.
CODING = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype"
_DECODED_AT_ONCE = 2**20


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
    """An array that is scaled and masked as xarray does it. Times stay the stored numbers.

    xarray would take 130 MiB of each worker. So it decodes only a sample, when the file is opened,
    which settles the dtype and checks the arithmetic here.
    """

    def __init__(self, stored: Source, attributes: Mapping[str, Any]) -> None:
        super().__init__(stored)
        self.coding = {name: attributes[name] for name in CODING if name in attributes}
        if self.coding.get("dtype") != "bool":  # xarray marks the booleans that it stores as bytes.
            self.coding.pop("dtype", None)
        try:
            self._agree_with(require("xarray", "netcdf", f"Decoding {stored.label}"))
        except (TypeError, ValueError) as error:
            raise FormatError(
                f"{self.label} cannot be decoded with {self.coding} ({error}); pass decode=False "
                "for the stored numbers"
            ) from None

    def _agree_with(self, xarray: Any) -> None:
        coding, dtype = self.coding, self.stored.dtype
        kinds = {("i", "true"): "u", ("u", "false"): "i"}
        kind = kinds.get((dtype.kind, coding.get("_Unsigned", "")))
        self._read_as = np.dtype(f"{kind}{dtype.itemsize}") if kind else dtype
        self._fills = [
            np.asarray(fill).astype(dtype).view(self._read_as)
            if name == "_FillValue" and kind
            else fill
            for name in ("_FillValue", "missing_value")
            for fill in np.ravel(coding.get(name, []))
            if not np.isnan(fill)
        ]
        with np.errstate(all="ignore"):
            numbers = 0, 1, -1, 2, 77, -100, 12345, *self._fills
            sample = np.array([np.asarray(each).astype(dtype) for each in numbers])
            packed = xarray.Dataset({"values": ("sample", sample, dict(coding))})
            theirs = xarray.decode_cf(packed, decode_times=False, decode_timedelta=False)["values"]
            self.dtype = as_dtype(theirs.dtype, self.label)
            # Newer versions of xarray first round a fill value to the stored floats.
            rounded = [dtype.type(fill) if dtype.kind == "f" else fill for fill in self._fills]
            for fills in (self._fills, rounded):
                self._fills = fills
                self._decode(sample, ours := np.empty(sample.shape, self.dtype))
                if np.array_equal(ours, theirs.values, equal_nan=True):
                    return
        raise ValueError("xarray gives these attributes a meaning that outcore lacks")

    def fingerprint(self) -> str:
        return repr((super().fingerprint(), self.coding))

    @property
    def grain(self) -> Shape:
        return self.stored.grain

    @property
    def overhead(self) -> int:
        # The two extra bytes are for the masks.
        held = 0 if self._is_plain else self._band_size * (self.stored.dtype.itemsize + 2)
        return self.stored.overhead + held

    @property
    def _is_plain(self) -> bool:
        """Whether decoding changes nothing, as with xarray's usual fill value of NaN."""
        is_scaled = self.coding.keys() & {"scale_factor", "add_offset"}
        return self.dtype == self.stored.dtype and not (self._fills or is_scaled)

    @property
    def _band_size(self) -> int:
        return int(np.prod(self._band))

    @property
    def _band(self) -> Shape:
        return band(self.shape, _DECODED_AT_ONCE, self.stored.grain)

    def fetched_bytes(self, region: Region) -> int:
        return self.stored.fetched_bytes(region)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        if self._is_plain:
            return self.stored.read(region, out)
        if out is None:
            out = np.empty(extent(region), self.dtype)
        is_small = np.prod(extent(region)) <= self._band_size
        for part in [region] if is_small else boxes(region, self._band):
            self._decode(self.stored.read(part), out[index(part, region)])
        return out

    def _decode(self, stored: np.ndarray, values: np.ndarray) -> None:
        values[...] = stored.view(self._read_as)
        for fill in self._fills:
            np.copyto(values, np.nan, where=values == fill)
        if "scale_factor" in self.coding:
            values *= self.coding["scale_factor"]
        if "add_offset" in self.coding:
            values += self.coding["add_offset"]
