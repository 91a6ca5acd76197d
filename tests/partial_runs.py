"""Planning small data as if it were large, so that tests reach the partials of long tiles."""

from contextlib import contextmanager
from unittest.mock import patch

from outcore.graph.core import cost


@contextmanager
def split_every_tile():
    """Plan for a machine so slow that every tile is too long for one task."""
    with patch.multiple(cost, FLOPS_PER_SECOND=1.0, READ_BYTES_PER_SECOND=1e3):
        yield
