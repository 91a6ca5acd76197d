"""Who may read what outcore makes on a disk."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

_ACL = "system.posix_acl_access"


def make_private_folder(path: str) -> None:
    """Make a folder that only its owner can enter, unless it exists.

    A setgid parent and a umask that lets the group write say that the group works together, as it
    must with a cluster whose workers are other users. Then the group may enter too.
    """
    is_offered = os.stat(os.path.dirname(path)).st_mode & stat.S_ISGID
    with suppress(FileExistsError):
        os.mkdir(path, 0o770 if is_offered else 0o700)
        mode = stat.S_IMODE(os.stat(path).st_mode)
        if is_offered and not mode & stat.S_IWGRP:
            os.chmod(path, mode & ~stat.S_IRWXG)


def inherit_permissions(new: str, old: str) -> None:
    """Give a file, or a folder and all in it, the permissions of the one that it will replace."""
    if not os.path.isdir(new):
        _copy_permissions(old, new)
        return
    # Any file of the old folder stands for them all.
    files = (os.path.join(folder, name) for folder, _, names in os.walk(old) for name in names)
    old_file = next(filter(os.path.isfile, files), None)
    for folder, _, names in os.walk(new):
        _copy_permissions(old, folder)
        for name in names if old_file else ():
            _copy_permissions(str(old_file), os.path.join(folder, name))


def _copy_permissions(old: str, new: str) -> None:
    before, now = os.stat(old), os.stat(new)
    mode = stat.S_IMODE(before.st_mode)
    if stat.S_ISDIR(now.st_mode):
        entering = 0 if stat.S_ISDIR(before.st_mode) else (mode & 0o444) >> 2
        mode |= entering | stat.S_IRWXU  # The owner must still be able to move it.
    elif stat.S_ISDIR(before.st_mode):
        mode &= 0o666
    with suppress(
        OSError, AttributeError
    ):  # Only Linux has these calls, and few files have a list.
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    if before.st_gid != now.st_gid:
        try:
            os.chown(new, -1, before.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # Another group gets no more rights.
    if mode != stat.S_IMODE(os.stat(new).st_mode):
        os.chmod(new, mode)
    if before.st_uid != now.st_uid:
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, before.st_uid, -1)
