"""The versions of the installed packages that a user's function may call."""

from __future__ import annotations

import sys
from collections.abc import Collection
from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from outcore.base.installed import CORE_PACKAGES
from outcore.base.traversal import ancestors

_list_distributions = cache(metadata.packages_distributions)


def find_versions(packages: Collection[str]) -> dict[str, str]:
    """Give the versions of these top-level packages, and of all that they require."""
    packages = set(packages) - sys.stdlib_module_names - {"outcore"}
    # The full list takes a while to make, and the core packages are distributed under their names.
    names: list[str] = [
        canonicalize_name(name)
        for each in packages
        for name in ([each] if each in CORE_PACKAGES else _list_distributions().get(each, ()))
    ]
    required = ancestors(names, lambda name: _read_metadata(name)[1])
    versions = {name: _read_metadata(name)[0] for name in required}
    for package in packages:  # After an upgrade, a process goes on with what it had imported.
        loaded = vars(sys.modules.get(package, sys)).get("__version__")
        if isinstance(loaded, str) and versions.setdefault(package, loaded) != loaded:
            versions[package] += f" with {loaded} imported"
    return dict(sorted(versions.items()))


@cache
def _read_metadata(name: str) -> tuple[str, list[str]]:
    """Read a distribution's version, and the names of those that it needs here."""
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return "absent", []
    listed = map(Requirement, distribution.requires or ())
    needed = [
        each.name for each in listed if not each.marker or each.marker.evaluate({"extra": ""})
    ]
    return distribution.version, list(map(canonicalize_name, needed))
