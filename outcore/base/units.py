"""Sizes in bytes."""

KiB = 2**10
MiB = 2**20
GiB = 2**30


def format_bytes(size: float) -> str:
    from dask.utils import format_bytes

    return format_bytes(int(size))
