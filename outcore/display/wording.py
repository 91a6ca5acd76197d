"""Figures and users' text, worded the same way in every view."""

from __future__ import annotations

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def dimensions(shape: Sequence[int]) -> str:
    """Format a shape."""
    return " × ".join(f"{size:,}" for size in shape) or "scalar"


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, in the plural if need be."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def flops(number: float) -> str:
    """Format a number of floating-point operations."""
    power = sum(number >= 999.5 * 1000**each for each in range(6))
    return f"{number / 1000**power:.3g} {' kMGTPE'[power].strip()}FLOP"


def duration(seconds: float) -> str:
    """Format a length of time."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 100 else f"{hours / 24:,.0f} days"


def printable(text: str) -> str:
    """Make text safe to print. A file name may hold line breaks, escapes or invalid UTF-8."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
