"""Objects in a store that fsspec reaches."""

from __future__ import annotations

import errno
import glob
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from outcore.base.errors import InvalidArgumentError, MissingExtraError, OutcoreError
from outcore.base.extras import require
from outcore.storage.files.location import Location, RangeReader, Stat

# The smallest part of an upload that S3 takes.
_PART_BYTES = 5 * 2**20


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
