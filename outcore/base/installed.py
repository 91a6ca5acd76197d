"""Telling the code of libraries from the user's own."""

from __future__ import annotations

import os
import re
import sys
import sysconfig

# These are libraries wherever they lie, as when one of them is installed for editing.
CORE_PACKAGES = frozenset({"numpy", "scipy", "numba", "sparse", "pandas", "outcore"})
_FOLDERS = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_FOLDER = re.compile(r"[\\/](site|dist)-packages[\\/]")


def is_installed(module_name: str | None) -> bool:
    """Whether a module belongs to Python or to an installed package, and so not to the user."""
    name = module_name or ""
    if name == "__main__":  # Under a profiler, this entry of sys.modules is the profiler.
        return False
    if name in sys.builtin_module_names or name.partition(".")[0] in CORE_PACKAGES:
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return file.startswith(_FOLDERS) or bool(_PACKAGE_FOLDER.search(file))
