"""A rough model of time, for choosing between tilings and for weighting progress."""

# One core of a recent server, reading through the page cache.
FLOPS_PER_SECOND = 40e9
READ_BYTES_PER_SECOND = 4e9
WRITE_BYTES_PER_SECOND = 1.5e9
TASK_SECONDS = 2e-3
# Quick tiles share a task up to this time.
_SHARED_TASK_SECONDS = 0.25
# A longer tile is cut into partials, so that a crash loses little.
LONGEST_TASK_SECONDS = 120
# Fetching a chunk again also means decompressing it again.
DECODING_SLOWNESS = 4

# More tasks at once than this mean many hosts, which reach their store through a network.
MOST_LOCAL_SLOTS = 48
SHARED_STORE_SLOWNESS = 10

# What one element costs outside BLAS, in the flops that BLAS would do meanwhile.
SIMPLE = 20.0
TRANSCENDENTAL = 200.0
SPARSE_TERM = 30.0


def seconds(flops: float = 0, read: float = 0, written: float = 0, tasks: float = 0) -> float:
    """Estimate the time that one core takes for this arithmetic, these bytes and these tasks."""
    return (
        flops / FLOPS_PER_SECOND
        + read / READ_BYTES_PER_SECOND
        + written / WRITE_BYTES_PER_SECOND
        + tasks * TASK_SECONDS
    )


def tiles_per_task(tile_seconds: float) -> int:
    """Return how many quick tiles should share a task, to repay handing it out."""
    return max(1, int(_SHARED_TASK_SECONDS / tile_seconds))
