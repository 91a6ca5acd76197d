"""Optional dependencies."""

import importlib
from types import ModuleType

from outcore.base.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which is in outcore's '{extra}' extra. "
            f'In the outcore checkout, run: pip install ".[{extra}]"'
        ) from error
