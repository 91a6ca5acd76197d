"""Walking a directed graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

T = TypeVar("T")


def ancestors(
    roots: Iterable[T], parents: Callable[[T], Iterable[T]] = attrgetter("inputs")
) -> Iterator[T]:
    """`roots` and all they are made from, inputs first. Iterative, since graphs can be deep."""
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        current, remaining = stack[-1]
        for following in remaining:
            if following not in seen:
                seen.add(following)
                stack.append((following, iter(parents(following))))
                break
        else:
            stack.pop()
            if current is not None:
                yield current
