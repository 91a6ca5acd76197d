"""Files and folders on a disk."""

from __future__ import annotations

import glob
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any, BinaryIO, Self

import numpy as np

from outcore.base import buffers
from outcore.storage.files.descriptors import (
    READ_FLAGS,
    exchange_paths,
    read_at,
    sync_path,
    write_together,
)
from outcore.storage.files.location import PARTIAL_SUFFIX, FillRequest, Location, RangeReader, Stat
from outcore.storage.files.permissions import inherit_permissions, make_private_folder
from outcore.storage.files.shared_disk import lock_file, lock_folder

_RESERVED_FROM = 2**21  # Larger files are written faster if their space is reserved first.
_BYTES_PER_WRITE, _PARTS_PER_WRITE = 2**22, 128
_MARK = "user.outcore.job"  # This is the name of an extended attribute.


class _LocalReader(RangeReader):
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        buffer = buffers.empty((max((length for _, length in ranges), default=0),), np.uint8)
        for offset, length in ranges:
            if offset < 0:
                offset = max(0, os.fstat(self.descriptor).st_size + offset)
            filled = 0
            while filled < length and (
                got := read_at(self.descriptor, [buffer[filled:length].data], offset + filled)
            ):
                filled += got
            yield buffer[:filled]

    def fill(self, requests: Iterable[FillRequest]) -> Iterator[bool]:
        for offset, arrays in requests:
            size = sum(map(len, arrays))
            # A short read may only have been interrupted, so it is repeated in the slower way.
            is_whole = read_at(self.descriptor, arrays, offset) == size
            yield is_whole or next(super().fill([(offset, arrays)]))

    def fill_rows(self, offsets: Sequence[int], rows: np.ndarray) -> bool:
        counts = map(read_at, [self.descriptor] * len(rows), zip(rows), offsets)
        return sum(counts) == rows.size or super().fill_rows(offsets, rows)

    def prefetch(self, offset: int, length: int) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, length, os.POSIX_FADV_WILLNEED)


def _write_parts(file: BinaryIO, parts: Iterable[Any]) -> None:
    """Write several parts with each call, since the system caches a few large writes faster.

    A writable part may be reused for the next one, so only read-only parts are held back.
    """
    held, size = list[memoryview](), 0
    for part in parts:
        held.append(view := memoryview(part).cast("B"))
        size += len(view)
        if not view.readonly or size >= _BYTES_PER_WRITE or len(held) == _PARTS_PER_WRITE:
            write_together(file, held)
            held, size = [], 0
    write_together(file, held)


class LocalLocation(Location):
    """An absolute path on this machine. It is written with "/", also on Windows."""

    is_local = True

    def __init__(self, path: str) -> None:
        super().__init__(path.replace(os.sep, "/"))

    @property
    def parent(self) -> Self:
        return replace(self, path=os.path.dirname(self.path))

    def parents(self) -> Iterator[Self]:
        return (replace(self, path=str(each)) for each in PurePath(self.path).parents[:-1])

    def nearest_existing(self) -> Self:
        root = replace(self, path=PurePath(self.path).anchor)
        return next((each for each in (self, *self.parents()) if each.exists()), root)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def is_file(self) -> bool:
        # Opening a file makes NFS ask its server, which `exists` may not do for a minute.
        with suppress(FileNotFoundError, NotADirectoryError), self.ranges():
            return True
        return False

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def is_empty_folder(self) -> bool:
        return self.is_folder() and not self.children()

    def is_special(self) -> bool:
        return os.path.exists(self.path) and not self.is_folder() and not os.path.isfile(self.path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def resolve(self) -> Self:
        return replace(self, path=os.path.realpath(self.path))

    def stat(self) -> Stat:
        status = os.stat(self.path)
        return Stat(status.st_size, status.st_mtime_ns)

    def files(self) -> dict[str, Stat]:
        found = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                file = LocalLocation(os.path.join(folder, name))
                with suppress(FileNotFoundError):
                    found[file.path[len(self.path) + 1 :]] = file.stat()
        return found

    def children(self) -> list[str]:
        return sorted(os.listdir(self.path)) if self.is_folder() else []

    def list_matches(self) -> list[Self]:
        # `glob` passes over a folder that it cannot list, and so would lose the files in it.
        levels = self.path.split("/")
        for depth in (at for at, level in enumerate(levels) if set(level) & set("*?[")):
            for folder in glob.iglob("/".join([*levels[:depth], ""]), recursive=True):
                if not folder.endswith("/lost+found/"):
                    os.scandir(folder).close()
        return [type(self)(path) for path in sorted(glob.glob(self.path, recursive=True))]

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @contextmanager
    def ranges(self) -> Iterator[RangeReader]:
        descriptor = os.open(self.path, READ_FLAGS)
        try:
            yield _LocalReader(descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def make_private_folder(self) -> None:
        self.parent.make_folder()
        make_private_folder(self.path)

    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        # This folder itself is never made: a task that outlives its run must leave nothing.
        folder = self.path
        for level in name.split("/")[:-1]:
            folder = f"{folder}/{level}"
            with suppress(FileExistsError):
                os.mkdir(folder)
        temporary = f"{self.path}/{name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            with open(temporary, "wb") as file:
                if size >= _RESERVED_FROM and hasattr(os, "posix_fallocate"):
                    with suppress(OSError):  # If the disk is full, the writing reports it.
                        os.posix_fallocate(file.fileno(), 0, size)
                _write_parts(file, parts)
            os.replace(temporary, f"{self.path}/{name}")
        except BaseException as error:
            with suppress(OSError):
                os.unlink(temporary)
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = f"{self.path}/{name}"
            raise

    def remove(self) -> None:
        if os.path.islink(self.path) or os.path.isfile(self.path):
            with suppress(FileNotFoundError):
                os.unlink(self.path)
            return
        # A replayed task may add or remove a file while the folder is being emptied.
        for _ in range(3):
            shutil.rmtree(self.path, ignore_errors=True)
            if not self.exists():
                return
        shutil.rmtree(self.path)

    def remove_emptied(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def lock(self) -> Callable[[], None]:
        return lock_file(self.path)

    def lock_folder(self) -> AbstractContextManager[None]:
        return lock_folder(self.path)

    def inherit_permissions(self, old: Self) -> None:
        inherit_permissions(self.path, old.path)

    def sync_name(self) -> None:
        with suppress(PermissionError):  # A folder may be open for writing, but not for reading.
            sync_path(self.parent.path)

    def sync(self) -> None:
        paths = [self.path]
        for folder, folders, names in os.walk(self.path):
            paths += [os.path.join(folder, name) for name in folders + names]
        for path in paths:
            sync_path(path)

    def device(self) -> int:
        return os.stat(self.nearest_existing().path).st_dev

    def free_bytes(self) -> float:
        return shutil.disk_usage(self.nearest_existing().path).free

    def read_mark(self) -> bytes | None:
        with suppress(OSError, AttributeError):  # Only Linux has these calls.
            return os.getxattr(self.path, _MARK)
        return None

    def write_mark(self, mark: bytes) -> None:
        with suppress(OSError, AttributeError):
            os.setxattr(self.path, _MARK, mark)

    def signature(self, markers: Collection[str]) -> object:
        return tuple(self.stat()) if self.exists() else None

    def publish(self, target: Self, aside: Self, markers: Collection[str]) -> None:
        # One rename can replace a file by a file, but nothing else.
        if target.exists() and (target.is_folder() or self.is_folder()):
            if exchange_paths(self.path, target.path):
                return
            os.rename(target.path, aside.path)
        os.replace(self.path, target.path)

    def is_published_at(self, target: Self, markers: Collection[str]) -> bool:
        return False  # A rename leaves nothing behind.
