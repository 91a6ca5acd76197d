"""The tensor that `group_ids` returns."""

from __future__ import annotations

from typing import Any, Self

from outcore.api.tensor import Tensor


class SegmentIds(Tensor):
    """Ids in which -1 marks a row of no group. As an index, it gives NaN and not the last group."""

    _marks_missing = True

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        converted = super().astype(dtype)
        return self._over(converted._node) if converted.dtype.kind == "i" else converted
