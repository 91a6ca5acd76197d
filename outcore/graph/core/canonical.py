"""The canonical form of a node's arguments, by which nodes are merged and jobs are identified."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

_LITERALS = type(None), str, bytes, range, np.dtype


def make_key(value: Any, name_object: Callable[[Any], Hashable]) -> Hashable:
    """Make a key that two arguments share only if they are sure to give the same values.

    `name_object` gives the key of all that is not a literal or a tuple: nodes, data and functions.
    """
    if type(value) is tuple:
        return tuple([make_key(item, name_object) for item in value])
    if isinstance(value, _LITERALS):
        return value
    if isinstance(value, complex | float | int | np.generic):
        # 1 and 1.0, or 0.0 and -0.0, are equal but give different results.
        return type(value).__name__, repr(value)
    return name_object(value)
