"""Noticing that an input is no longer what was opened."""

from outcore.base.errors import InputChangedError
from outcore.storage.files.location import Location, Stat


def changed(what: object) -> InputChangedError:
    return InputChangedError(f"{what} changed after it was opened; open it again and rerun")


def check_unchanged(location: Location, stat: Stat) -> None:
    try:
        if location.stat() != stat:
            raise changed(location)
    except FileNotFoundError:
        raise changed(location) from None
