"""Which of the values that a function holds it can use.

An object often holds more than a function uses: its constructor read a file, or its `fit` method
draws random numbers. So an attribute counts only if code that can run mentions its name.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

# Code that mentions one of these may use any attribute.
REFLECTION = frozenset(
    {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "getmembers"}
    | {"asdict", "astuple", "dumps", "format_map"}
)
# Code that mentions one of these may make an object.
_CONSTRUCTION = frozenset({"__init__", "type", "__class__", "replace"})
# Python and libraries call these methods for the user, whose code need not mention them.
_IMPLICIT = re.compile(
    r"__(?!(repr|eq|hash|setattr|delattr|getstate|setstate|reduce|del)__)\w+__"
    r"|r?mat(vec|mat)|transform|predict\w*|forward"
)


def list_triggers(attribute: str) -> Collection[str]:
    """List the names whose mention puts an attribute to use. With none, it is always in use."""
    if attribute in ("__init__", "__new__", "__post_init__"):
        return _CONSTRUCTION
    return () if _IMPLICIT.fullmatch(attribute) else REFLECTION | {attribute}


class Reachability:
    """A graph of which value holds which, and of the names that each one's code mentions."""

    def __init__(self) -> None:
        self._links: dict[int, list[tuple[Any, Collection[str]]]] = defaultdict(list)
        self._names: dict[int, set[str]] = defaultdict(set)
        self.strings: set[str] = set()  # Through reflection, any of these may name an attribute.

    def link(self, holder: Any, held: Any, triggers: Collection[str] = ()) -> None:
        """Record that `holder` holds a value, which is used if one of `triggers` is mentioned."""
        self._links[id(holder)].append((held, triggers))

    def unlink(self, holder: Any, kept: Iterable[Any]) -> None:
        """Forget all that `holder` holds, except the `kept` values."""
        ids = set(map(id, kept))
        self._links[id(holder)] = [link for link in self._links[id(holder)] if id(link[0]) in ids]

    def mention(self, holder: Any, names: Iterable[str]) -> None:
        """Record the names that are mentioned once `holder` is in use."""
        self._names[id(holder)].update(names)

    def list_names(self) -> set[str]:
        """List the names that any code mentions, whether or not it can run."""
        return self._add_strings(set().union(*self._names.values()))

    def list_reached(self, root: Any, barriers: Collection[int] = ()) -> list[Any]:
        """List the values that `root` can use, without passing through those with these ids."""
        reached: dict[int, Any] = {}
        names: set[str] = set()
        waiting: list[tuple[Any, Collection[str]]] = []
        ready = [root]
        while ready:
            for held in ready:
                if id(held) not in reached and id(held) not in barriers:
                    reached[id(held)] = held
                    names |= self._names.get(id(held), set())
                    waiting += self._links.get(id(held), ())
            names = self._add_strings(names)
            ready = [held for held, by in waiting if not by or not names.isdisjoint(by)]
            waiting = [(held, by) for held, by in waiting if by and names.isdisjoint(by)]
        return list(reached.values())

    def _add_strings(self, names: set[str]) -> set[str]:
        return names | self.strings if names & REFLECTION else names
