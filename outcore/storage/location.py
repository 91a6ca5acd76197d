"""Paths and URLs behind one small interface: ranged reads, atomic puts, listing, removal."""

from __future__ import annotations

import errno
import glob
import itertools
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from outcore.base import buffers
from outcore.base.errors import InvalidArgumentError, MissingExtraError, OutcoreError
from outcore.base.extras import require

PARTIAL_SUFFIX = ".partial"
_RESERVED_FROM = 2**23
JOB_SUFFIX = ".outcore-job"
# The smallest part of an upload that S3 takes.
_PART_BYTES = 5 * 2**20


class Stat(NamedTuple):
    size: int
    version: int | str  # the modification time in nanoseconds, or an ETag


Request = tuple[int, Sequence[np.ndarray]]  # an offset, and byte arrays for what follows it


class RangeReader(ABC):
    """An open file. Offsets below zero count from its end."""

    @abstractmethod
    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        """The bytes of each (offset, length), short at the end of the file.

        Each array is valid only until the next is asked for.
        """

    def read(self, offset: int, length: int) -> np.ndarray:
        return next(self.read_many([(offset, length)]))

    def fill(self, requests: Iterable[Request]) -> Iterator[bool]:
        """Fill each request's arrays in turn, and say whether the file reached that far."""
        requests = list(requests)
        ranges = [(offset, sum(map(len, arrays))) for offset, arrays in requests]
        for (_, arrays), data in zip(requests, self.read_many(ranges), strict=True):
            is_whole = len(data) == sum(map(len, arrays))
            for array in arrays if is_whole else ():
                array[...], data = data[: len(array)], data[len(array) :]
            yield is_whole

    def prefetch(self, offset: int, length: int) -> None:  # noqa: B027
        """Say that a range will be read soon."""


@dataclass(frozen=True, repr=False)
class Location(ABC):
    """A file or folder. Its text form never shows credentials."""

    path: str

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def __repr__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.path) if "://" in self.path else self.path

    @property
    def name(self) -> str:
        return repr(self).rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def suffixed(self, suffix: str) -> Self:
        return replace(self, path=self.path + suffix)

    def resolved(self) -> Self:
        """The same place, with symbolic links followed."""
        return self

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def stat(self) -> Stat: ...

    @abstractmethod
    def files(self) -> dict[str, Stat]:
        """Every file below this folder, by relative path; none if there is no folder."""

    @abstractmethod
    def children(self) -> list[str]: ...

    @abstractmethod
    def open(self) -> BinaryIO: ...

    @abstractmethod
    def ranges(self) -> AbstractContextManager[RangeReader]: ...

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        """Make the file `name` below this folder from buffers, all at once or not at all.

        `size`, if given, is no more than the buffers' total.
        """

    @abstractmethod
    def remove(self) -> None:
        """Remove this file or folder, if it exists."""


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
                got := os.preadv(self.descriptor, [buffer[filled:length].data], offset + filled)
            ):
                filled += got
            yield buffer[:filled]

    def fill(self, requests: Iterable[Request]) -> Iterator[bool]:
        for offset, arrays in requests:
            size = sum(map(len, arrays))
            # After a short read, the general way tells an interruption from the end of the file.
            is_whole = os.preadv(self.descriptor, arrays, offset) == size  # type: ignore[arg-type]
            yield is_whole or next(super().fill([(offset, arrays)]))

    def prefetch(self, offset: int, length: int) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, length, os.POSIX_FADV_WILLNEED)


class LocalLocation(Location):
    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def resolved(self) -> Self:
        return replace(self, path=os.path.realpath(self.path))

    def stat(self) -> Stat:
        status = os.stat(self.path)
        return Stat(status.st_size, status.st_mtime_ns)

    def files(self) -> dict[str, Stat]:
        found = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                path = os.path.join(folder, name)
                with suppress(FileNotFoundError):
                    found[path[len(self.path) + 1 :]] = LocalLocation(path).stat()
        return found

    def children(self) -> list[str]:
        return sorted(os.listdir(self.path)) if self.is_folder() else []

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    @contextmanager
    def ranges(self) -> Iterator[RangeReader]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield _LocalReader(descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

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
                    with suppress(OSError):  # only faster; a full disk shows in the writing
                        os.posix_fallocate(file.fileno(), 0, size)
                file.writelines(parts)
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

    def sync(self) -> None:
        """Force this file, or everything in this folder, to the disk."""
        paths = [self.path]
        for folder, folders, names in os.walk(self.path):
            paths += [os.path.join(folder, name) for name in folders + names]
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@dataclass(frozen=True, repr=False)
class RemoteLocation(Location):
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @contextmanager
    def filesystem(self) -> Iterator[tuple[Any, str]]:
        """The fsspec filesystem and this path in it; a backend's own errors become OSErrors."""
        import fsspec

        if self.path.startswith("s3"):
            require("s3fs", "s3", f"Opening {self}")
        try:
            opened = fsspec.url_to_fs(self.path, use_listings_cache=False, **self.options)
        except ImportError as error:
            raise MissingExtraError(f"{self}: {error}") from error
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"{self}: {error}") from error
        try:
            yield opened
        except OSError as error:
            if isinstance(error, OutcoreError):
                raise
            if error.errno:
                error.filename = str(self)
                raise
            # A store's "Access Denied" or "Forbidden" does not say to what.
            kinds = FileNotFoundError, PermissionError, OSError
            kind = next(each for each in kinds if isinstance(error, each))
            raise kind(f"{self}: {str(error).replace(self.path, str(self))}") from None
        except Exception as error:
            raise ConnectionError(f"{self}: {type(error).__name__}") from None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_folder(self) -> bool:
        return self._kind() == "directory"

    def _kind(self) -> str | None:
        # fsspec's own `exists` and `isdir` report an unreachable store as a missing file.
        with self.filesystem() as (fs, path), suppress(FileNotFoundError):
            return fs.info(path)["type"]
        return None

    def stat(self) -> Stat:
        with self.filesystem() as (fs, path):
            return _remote_stat(fs.info(path))

    def files(self) -> dict[str, Stat]:
        with self.filesystem() as (fs, path):
            found = fs.find(path, detail=True)
        return {
            name[len(path) + 1 :]: _remote_stat(info)
            for name, info in found.items()
            if name.startswith(f"{path}/") and not name.endswith("/")
        }

    def children(self) -> list[str]:
        with self.filesystem() as (fs, path), suppress(FileNotFoundError):
            names = (name.rstrip("/") for name in fs.ls(path, detail=False))
            return sorted(name.rpartition("/")[2] for name in names if name != path)
        return []

    def read_bytes(self) -> bytes:
        with self.filesystem() as (fs, path):
            return fs.cat_file(path)

    def open(self) -> BinaryIO:
        with self.filesystem() as (fs, path):
            return fs.open(path, "rb", block_size=_PART_BYTES)

    @contextmanager
    def ranges(self) -> Iterator[RangeReader]:
        yield _RemoteReader(self)

    def make_folder(self) -> None:
        with self.filesystem() as (fs, path):
            if not fs.async_impl:  # object stores have no folders, and would make a bucket
                fs.makedirs(path, exist_ok=True)

    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        (self / name).parent.make_folder()
        head, rest = bytearray(), iter(parts)
        while len(head) < _PART_BYTES and (part := next(rest, None)) is not None:
            head += memoryview(part)
        with self.filesystem() as (fs, path):
            if len(head) < _PART_BYTES and fs.async_impl:  # one request rather than three
                fs.pipe_file(f"{path}/{name}", bytes(head))
                return
            file = fs.open(f"{path}/{name}", "wb", block_size=_PART_BYTES, autocommit=False)
        try:
            for part in itertools.chain([head], rest):  # whose own errors are not the store's
                with self.filesystem():
                    file.write(memoryview(part))
                head.clear()
            with self.filesystem():
                file.close()
                file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # or collecting it would upload what it still holds
            raise

    def remove(self) -> None:
        with self.filesystem() as (fs, path), suppress(FileNotFoundError):
            if not glob.has_magic(path):
                fs.rm(path, recursive=True)
                return
            for name in fs.find(path):  # `rm` would take the name as a pattern
                fs.rm_file(name)

    def copy_to(self, target: RemoteLocation, names: Sequence[str]) -> None:
        """Copy files from below this folder to below `target`, inside the store."""
        with self.filesystem() as (fs, path), target.filesystem() as (_, target_path):
            sources, targets = (
                [f"{root}/{name}" for name in names] for root in (path, target_path)
            )
            if names:
                fs.copy(sources, targets, on_error="raise")


class _RemoteReader(RangeReader):
    _AT_ONCE = 8

    def __init__(self, location: RemoteLocation) -> None:
        self.location = location

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        for first in range(0, len(ranges), self._AT_ONCE):
            batch = ranges[first : first + self._AT_ONCE]
            starts = [offset for offset, _ in batch]
            stops = [offset + length if offset >= 0 else None for offset, length in batch]
            with self.location.filesystem() as (fs, path):
                found = fs.cat_ranges([path] * len(batch), starts, stops, on_error="return")
                for at, data in enumerate(found):
                    if self._is_past_the_end(data, starts[at]):
                        found[at] = b""
                    elif isinstance(data, BaseException):
                        raise data
            yield from (np.frombuffer(data, np.uint8) for data in found)

    def _is_past_the_end(self, answer: Any, start: int) -> bool:
        """S3 refuses such a range, where a file gives no bytes."""
        refused = isinstance(answer, OSError) and answer.errno == errno.EINVAL
        return refused and max(start, 0) >= self.location.stat().size


def _remote_stat(info: Mapping[str, Any]) -> Stat:
    marks = (info[key] for key in ("ETag", "etag", "mtime", "updated", "created") if key in info)
    return Stat(info["size"], str(next(marks, "")).strip('"'))


def locate(path: Any, storage_options: Mapping[str, Any] | None = None) -> Location:
    """The location that a path or URL names. Local ones become absolute: workers run elsewhere."""
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise InvalidArgumentError(f"expected a path or URL, got {path!r}")
    text = os.fsdecode(path)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif "://" in text:
        return RemoteLocation(text.rstrip("/"), dict(storage_options or {}))
    return LocalLocation(os.path.abspath(os.path.expanduser(text)))
