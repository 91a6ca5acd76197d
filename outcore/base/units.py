"""Sizes in bytes."""

KiB = 2**10
MiB = 2**20
_UNITS = "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"


def format_bytes(size: float) -> str:
    """Three digits, so that columns stay narrow."""
    power = sum(size >= 999.5 * 1024**each for each in range(6))
    return f"{size / 1024**power:.3g} {_UNITS[power]}"
