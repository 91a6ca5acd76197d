"""Refusing labels that are probably one, written in two ways."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np

from outcore.base.errors import InvalidArgumentError

_PIECE_LABELS = 2**14
_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0")
_KEEP = "keep them apart with compare='text' (--compare)"


def check_accents(labels: np.ndarray, where: str) -> None:
    """Refuse text that differs only in whether its accents are characters of their own."""
    remedy = f"their accents are encoded differently, so normalize them to NFC, or {_KEEP}"
    _check(labels, where, None, partial(unicodedata.normalize, "NFC"), remedy)


def check_spaces(labels: np.ndarray, where: str) -> None:
    """Refuse text that differs only in the spaces around it."""
    remedy = f"trim them with compare='value', or {_KEEP}"
    _check(labels, where, lambda piece: np.strings.strip(piece) != piece, str.strip, remedy)


def check_whole_floats(labels: np.ndarray, where: str) -> None:
    """Refuse 7 beside 7.0, in a column that is text because of its other labels."""

    def simplify(label: str) -> str:
        return found[1] if (found := _WHOLE_FLOAT.fullmatch(label)) else label

    remedy = f"write them alike, or {_KEEP}"
    _check(labels, where, lambda piece: np.strings.endswith(piece, ".0"), simplify, remedy)


def _check(
    labels: np.ndarray,
    where: str,
    select: Callable[[np.ndarray], np.ndarray] | None,
    simplify: Callable[[str], str],
    remedy: str,
) -> None:
    """Raise if two labels are equal after `simplify`. `select` finds those that it may change."""
    pieces = [labels[at : at + _PIECE_LABELS] for at in range(0, len(labels), _PIECE_LABELS)]
    changed: dict[str, str] = {}
    for is_first_pass in (True, False):
        for piece in pieces if is_first_pass or changed else ():
            for label in (piece[select(piece)] if select and is_first_pass else piece).tolist():
                if (simple := simplify(label)) != label:
                    changed.setdefault(simple, label)
                if (other := changed.get(simple, label)) != label:
                    raise InvalidArgumentError(
                        f"group_ids: {where} has both {other!a} and {label!a}; {remedy}"
                    )
