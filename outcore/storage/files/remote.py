"""Objects in a store that fsspec reaches."""

from __future__ import annotations

import errno
import glob
import itertools
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Self

import numpy as np

from outcore.base.errors import (
    InvalidArgumentError,
    MissingExtraError,
    OutcoreError,
    UnsupportedError,
)
from outcore.base.extras import require
from outcore.storage.files.location import Location, RangeReader, Stat

_PART_BYTES = 5 * 2**20  # This is the smallest part of an upload that S3 takes.
# A batch of replies is held whole, and comes out of the margin of the budget.
_BATCH_BYTES, _BATCH_REQUESTS, _JOINED_BYTES = 2**23 + 2**10, 32, 2**21 + 2**10
# Backends name a file's version in these ways. The last three are HTTP's, FTP's and WebHDFS's.
_VERSION_KEYS = (
    *("ETag", "etag", "mtime", "updated", "created"),
    *("Last-Modified", "modify", "modificationTime"),
)


@dataclass(frozen=True, repr=False)
class RemoteLocation(Location):
    """A URL, with the `storage_options` that give access to it."""

    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @contextmanager
    def filesystem(self) -> Iterator[tuple[Any, str]]:
        """Give the fsspec filesystem and this path in it, and turn its errors into OSErrors."""
        import fsspec

        if self.path.startswith("s3"):
            require("s3fs", "s3", f"Opening {self}")
        try:
            opened = fsspec.url_to_fs(self.path, **self._backend_options())
        except ImportError as error:
            raise MissingExtraError(f"{self}: {error}") from error
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"{self}: {error}") from error
        try:
            yield opened
        except OutcoreError:
            raise
        except OSError as error:
            if error.errno:
                error.filename = str(self)
                raise
            # A store's "Access Denied" or "Forbidden" does not say to what.
            kinds = FileNotFoundError, PermissionError, OSError
            kind = next(each for each in kinds if isinstance(error, each))
            raise kind(f"{self}: {str(error).replace(self.path, str(self))}") from None
        except Exception as error:
            raise ConnectionError(f"{self}: {type(error).__name__}") from None

    def _backend_options(self) -> dict[str, Any]:
        options = dict(self.options)
        if not self.path.startswith(("sftp://", "ssh://")):  # These have no cache, and refuse it.
            options["use_listings_cache"] = False
        if self.path.startswith("s3"):  # Otherwise s3fs asks for a file's size before reading it.
            options.setdefault("max_concurrency", 1)
        if self._is_http:
            client = options.get("client_kwargs", {})
            # A server that compresses a reply ignores its range.
            headers = {"Accept-Encoding": "identity", **client.get("headers", {})}
            checks = {"headers": headers, "raise_for_status": _check_http_range}
            options["client_kwargs"] = client | checks
        return options

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        # `exists` takes a second request for a missing file, to rule out a folder of that name.
        with suppress(FileNotFoundError), self.ranges() as file:
            file.read(0, 1)
            return True
        return False

    def is_folder(self) -> bool:
        return self._kind() == "directory"

    def is_empty_folder(self) -> bool:
        # Some object stores go on listing the folders of deleted objects for a while.
        return self.is_folder() and not self.files()

    def _kind(self) -> str | None:
        # fsspec's own `exists` and `isdir` report an unreachable store as a missing file.
        with suppress(FileNotFoundError):
            return self._read_info()["type"]
        return None

    def _read_info(self) -> Mapping[str, Any]:
        with self.filesystem() as (fs, path):
            try:
                return fs.info(path)
            except FileNotFoundError as error:
                if self._is_http and error.__cause__:
                    _raise_unless_missing(error.__cause__)
                raise

    @property
    def _is_http(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    def stat(self) -> Stat:
        info = self._read_info()
        if info["size"] is None:
            raise UnsupportedError(f"the server does not give the size of {self}; download it")
        return _stat_of(info)

    def files(self) -> dict[str, Stat]:
        with self.filesystem() as (fs, path):
            found = fs.find(path, detail=True)
        return {
            name[len(path) + 1 :]: _stat_of(info)
            for name, info in found.items()
            if name.startswith(f"{path}/") and not name.endswith("/")
        }

    def children(self) -> list[str]:
        with self.filesystem() as (fs, path), suppress(FileNotFoundError):
            names = (name.rstrip("/") for name in fs.ls(path, detail=False))
            return sorted(name.rpartition("/")[2] for name in names if name != path)
        return []

    def list_matches(self) -> list[Self]:
        with self.filesystem() as (fs, path):
            start = self.path.removesuffix(path)
            return [replace(self, path=start + name) for name in sorted(fs.glob(path))]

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
            if not fs.async_impl:  # Object stores have no folders, and would make a bucket.
                fs.makedirs(path, exist_ok=True)

    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        (self / name).parent.make_folder()
        head, rest = bytearray(), iter(parts)
        while len(head) < _PART_BYTES and (part := next(rest, None)) is not None:
            head += memoryview(part)
        with self.filesystem() as (fs, path):
            if len(head) < _PART_BYTES and fs.async_impl:  # This takes one request, not three.
                fs.pipe_file(f"{path}/{name}", bytes(head))
                return
            file = fs.open(f"{path}/{name}", "wb", block_size=_PART_BYTES, autocommit=False)
        try:
            # An error in making a part is not the store's, so only the writing is wrapped.
            for part in itertools.chain([head], rest):
                with self.filesystem():
                    file.write(memoryview(part))
                head.clear()
            with self.filesystem():
                file.close()
                file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # Otherwise its finalizer would upload what it still holds.
            raise

    def remove(self) -> None:
        with self.filesystem() as (fs, path), suppress(FileNotFoundError):
            if not glob.has_magic(path):
                fs.rm(path, recursive=True)
                return
            for name in fs.find(path):  # `rm` would take the name as a pattern.
                fs.rm_file(name)

    def signature(self, markers: Collection[str]) -> object:
        if not self.is_folder():
            return tuple(self.stat()) if self.exists() else None
        return [(self / name).read_bytes() for name in markers if (self / name).exists()] or None

    def publish(self, target: Self, aside: Self, markers: Collection[str]) -> None:
        # An object store cannot rename. The markers go first and come last, the outermost
        # being the first to go and the last to come.
        def markers_among(names: Iterable[str]) -> list[str]:
            return sorted((name for name in names if name.rpartition("/")[2] in markers), key=len)

        names = list(self.files())
        for name in markers_among(target.files()):
            (target / name).remove()
        target.remove()
        # s3fs ignores a denied deletion, and an old chunk would be read where this store has none.
        if left := target.files().keys() - names:
            raise PermissionError(
                f"{len(left):,} old objects of {target} could not be deleted; allow deleting them, "
                "or save to a new path"
            )
        last = markers_among(names)
        self.copy_to(target, [name for name in names if name not in last])
        for name in reversed(last):
            self.copy_to(target, [name])

    def copy_to(self, target: RemoteLocation, names: Sequence[str]) -> None:
        """Copy files from below this folder to below `target`, inside the store."""
        with self.filesystem() as (fs, path), target.filesystem() as (_, target_path):
            sources, targets = (
                [f"{root}/{name}" for name in names] for root in (path, target_path)
            )
            if names:
                fs.copy(sources, targets, on_error="raise")


class _RemoteReader(RangeReader):
    """Joins ranges that touch, and sends several requests at once."""

    def __init__(self, location: RemoteLocation) -> None:
        self.location = location

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        for batch in _batch_requests(ranges):
            starts = [offset for offset, _ in batch]
            stops = [offset + sum(lengths) if offset >= 0 else None for offset, lengths in batch]
            with self.location.filesystem() as (fs, path):
                found = fs.cat_ranges([path] * len(batch), starts, stops, on_error="return")
                replies = list(map(self._check_reply, found, starts, stops))
            for reply, (_, lengths) in zip(replies, batch, strict=True):
                yield from np.split(np.frombuffer(reply, np.uint8), np.cumsum(lengths[:-1]))

    def _check_reply(self, reply: bytes | BaseException, start: int, stop: int | None) -> bytes:
        """Return the reply to a request for `file[start:stop]`, if it has the right length."""
        if isinstance(reply, BaseException):
            # S3 and HTTP refuse a range that starts past the end, where a file gives no bytes.
            codes = getattr(reply, "errno", None), getattr(reply, "status", None)
            if (codes[0] == errno.EINVAL or codes[1] == 416) and not self._length(start, stop):
                return b""
            raise reply
        if len(reply) != (stop or 0) - start and len(reply) != (due := self._length(start, stop)):
            raise OSError(f"the server sent {len(reply):,} bytes for a range of {due:,}")
        return reply

    def _length(self, start: int, stop: int | None) -> int:
        return len(range(self.location.stat().size)[start:stop])


def _batch_requests(ranges: Sequence[tuple[int, int]]) -> Iterator[list[tuple[int, list[int]]]]:
    """Yield batches of requests. Each request is an offset and the lengths that follow it."""
    batch: list[tuple[int, list[int]]] = []
    size, end = 0, None
    for offset, length in ranges:
        if batch and (size + length > _BATCH_BYTES or len(batch) == _BATCH_REQUESTS):
            yield batch
            batch, size, end = [], 0, None
        if offset == end and batch[-1][0] >= 0 and end - batch[-1][0] + length <= _JOINED_BYTES:
            batch[-1][1].append(length)
        else:
            batch.append((offset, [length]))
        size, end = size + length, offset + length
    if batch:
        yield batch


async def _check_http_range(response: Any) -> None:
    """Refuse a reply that is not the requested range, before its body is downloaded.

    A server may ignore `Range` and send the whole file, which fsspec would take for the range.
    """
    asked = re.fullmatch(r"bytes=(\d*)-(\d*)", response.request_info.headers.get("Range", ""))
    if not asked or not response.ok:
        return
    sent = re.match(r"bytes (\d+)-(\d+)/(\d+)?", response.headers.get("Content-Range", ""))
    if sent:
        start, stop, size = int(sent[1]), int(sent[2]) + 1, int(sent[3] or sys.maxsize)
    else:
        start, stop = 0, (size := response.content_length or sys.maxsize)
    first, last = asked.groups()
    part = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
    wanted = range(size)[part]
    # A reply that starts rightly but is short is left to the check of its length.
    if response.content_length != 0 and (start != wanted.start or stop > wanted.stop):
        response.close()
        raise UnsupportedError(
            f"the server of {RemoteLocation(str(response.url))} ignores requests for a range of "
            "bytes, so the file cannot be read in parts; download it, or use a server that "
            "honours the Range header"
        )


def _raise_unless_missing(cause: BaseException) -> None:
    """fsspec calls a file missing whatever went wrong with the HTTP request for its size."""
    status = getattr(cause, "status", None)
    if status in (401, 403):
        raise PermissionError(f"the server denies access (HTTP {status})")
    if status not in (404, 410):
        what = f"HTTP {status}" if status else type(cause).__name__
        raise ConnectionError(f"the server is unavailable ({what})")


def _stat_of(info: Mapping[str, Any]) -> Stat:
    versions = (info[key] for key in _VERSION_KEYS if info.get(key) is not None)
    return Stat(info["size"], str(next(versions, "")).strip('"'))
