"""Indexing by segment ids, in which -1 stands for no group and not for the last one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from outcore.base.dtypes import INEXACT
from outcore.base.errors import InvalidIndexError
from outcore.graph.array.elementwise import cast, where
from outcore.graph.core.leaves import constant
from outcore.graph.core.node import Node


class IdsWithGaps(np.ndarray):
    """Segment ids, some of which are -1."""


def select_with_gaps(x: Node, items: list[Any], select: Callable[[Node, list[Any]], Node]) -> Node:
    """Do as `select` does, with NaN wherever an item that is `IdsWithGaps` is -1."""
    if x.sparse or x.dtype not in INEXACT:
        raise InvalidIndexError(
            f"an index from group_ids is -1 for a missing label, and a {'sparse ' * x.sparse}"
            f"tensor of {x.dtype.name} has no NaN for it; index with ids[ids >= 0], or convert the "
            "tensor with .todense().astype(float)"
        )
    plain = [np.asarray(item)[()] if isinstance(item, IdsWithGaps) else item for item in items]
    result = select(x, plain)
    for at, item in enumerate(items):
        if isinstance(item, IdsWithGaps):
            gaps = np.asarray(item) < 0
            later = _count_later_axes(x, plain, at) if item.ndim else 0
            mask = constant(np.reshape(gaps, item.shape + (1,) * later))
            result = cast(where(mask, np.nan, result), x.dtype)
    return result


def _count_later_axes(x: Node, items: list[Any], at: int) -> int:
    """Count the result's axes after those of the arrays, which stand together with item `at`."""
    skipped = x.ndim - sum(item is not None and item is not ... for item in items)
    is_skipped_earlier = any(item is ... for item in items[:at])
    later = sum(item is None or type(item) is slice for item in items[at + 1 :])
    return later if is_skipped_earlier else later + skipped
