"""Objects in a store that fsspec reaches."""

from __future__ import annotations

import glob
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO, ClassVar, Self, TypeVar

import xxhash

from outcore.base.errors import (
    InvalidArgumentError,
    MissingExtraError,
    OutcoreError,
    UnsupportedError,
)
from outcore.base.extras import require
from outcore.base.redaction import without_secrets
from outcore.base.retrying import retry_request
from outcore.storage.files.location import Location, RangeReader, Stat
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.remote_reader import RemoteReader, find_status

T = TypeVar("T")

PART_BYTES = 5 * 2**20  # A larger object is not joined in memory to be sent.
# Backends name a file's version in these ways. The last three are HTTP's, FTP's and WebHDFS's.
_VERSION_KEYS = (
    *("ETag", "etag", "mtime", "updated", "created"),
    *("Last-Modified", "modify", "modificationTime"),
)
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
# These parameters change when a signed URL of S3, Google or Azure is renewed.
_SIGNATURE = re.compile(
    r"(?i)(?<=[?&])x-(amz|goog)-(signature|date|expires|credential|security-token)=[^&]*"
)
_AZURE_SIGNATURE = re.compile(r"(?<=[?&])(sig|st|se|skt|ske)=[^&]*")


@dataclass(frozen=True, repr=False)
class RemoteLocation(Location):
    """A URL, with the `storage_options` that give access to it."""

    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    needs: ClassVar[tuple[str, str] | None] = None  # This is a module, and the extra that has it.

    def hash_address(self) -> str:
        # A short password could be found again from its hash.
        address = _SIGNATURE.sub("", _PASSWORD.sub(r"\1@", self.path))
        if re.search(r"[?&]sv=\d{4}-", address):
            address = _AZURE_SIGNATURE.sub("", address)
        # These options say which server or which file is meant.
        names = "endpoint_url", "account_name", "host", "port", "params"
        return xxhash.xxh3_128_hexdigest(repr([address, *map(self.options.get, names)]).encode())

    def request(self, action: Callable[[Any, str], T]) -> T:
        """Call `action` with the fsspec filesystem and this path in it, again if the store fails.

        It raises FileNotFoundError only if the store says so, and other OSErrors for its faults.
        """

        def attempt() -> T:
            with self._translate_errors():
                return action(*self._connect())

        return retry_request(attempt)

    def _connect(self) -> tuple[Any, str]:
        if self.needs:
            require(*self.needs, f"Opening {self}")
        try:
            return self._open_filesystem()
        except OutcoreError:
            raise
        except ImportError as error:
            raise MissingExtraError(f"{self}: {self._quote(error)}") from None
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(f"{self}: {self._quote(error)}") from None

    def _open_filesystem(self) -> tuple[Any, str]:
        import fsspec

        return fsspec.url_to_fs(self.path, **self._list_backend_options())

    def _quote(self, error: object) -> str:
        """Return a client library's text without the credentials that it may hold."""
        text = str(error).replace(self.path, str(self))
        # Some libraries quote a path without its scheme, or the query alone.
        return without_secrets(text, {**self.options, "?": self.path.partition("?")[2]})

    def _list_backend_options(self) -> dict[str, Any]:
        return {**self.options, "use_listings_cache": False}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OutcoreError:
            raise
        except OSError as error:
            if error.errno:
                raise OSError(error.errno, self._quote(error.strerror), str(self)) from None
            # A store's "Access Denied" or "Forbidden" does not say to what.
            kinds = FileNotFoundError, PermissionError, ConnectionError
            kind = next((each for each in kinds if isinstance(error, each)), ConnectionError)
            raise kind(f"{self}: {self._quote(error)}") from None
        except Exception as error:
            fault = describe_fault(error)
            raise type(fault)(f"{self}: {fault}") from None

    def exists(self) -> bool:
        return self._find_kind() is not None

    def is_file(self) -> bool:
        # `exists` takes a second request for a missing file, to rule out a folder of that name.
        with suppress(FileNotFoundError), self.ranges() as file:
            file.read(0, 1)
            return True
        return False

    def is_folder(self) -> bool:
        return self._find_kind() == "directory"

    def is_empty_folder(self) -> bool:
        # Some object stores go on listing the folders of deleted objects for a while.
        return self.is_folder() and not self.files()

    def _find_kind(self) -> str | None:
        # fsspec's own `exists` and `isdir` report an unreachable store as a missing file.
        with suppress(FileNotFoundError):
            return self._read_info()["type"]
        return None

    def _read_info(self) -> Mapping[str, Any]:
        return self.request(lambda fs, path: fs.info(path))

    def stat(self) -> Stat:
        info = self._read_info()
        if info["size"] is None:
            raise UnsupportedError(f"the server does not give the size of {self}; download it")
        return read_stat(info)

    def files(self) -> dict[str, Stat]:
        def list_files(fs: Any, path: str) -> dict[str, Stat]:
            found = fs.find(path, detail=True)  # For a file, adlfs gives a list of its name.
            return {
                name[len(path) + 1 :]: read_stat(found[name])
                for name in found
                if name.startswith(f"{path}/") and not name.endswith("/")
            }

        return self.request(list_files)

    def children(self) -> list[str]:
        def list_names(fs: Any, path: str) -> list[str]:
            names = (name.rstrip("/") for name in fs.ls(path, detail=False))
            return sorted({name.rpartition("/")[2] for name in names if name != path})

        with suppress(FileNotFoundError):
            return self.request(list_names)
        return []

    def list_matches(self) -> list[Self]:
        def match(fs: Any, path: str) -> list[Self]:
            # A backend may rewrite the start of a URL, as Azure's does with container@account.
            start = len(re.split(r"[*?[]", path)[0].rpartition("/")[0])
            urls = (self.path.replace(path[start:], name[start:], 1) for name in fs.glob(path))
            return [replace(self, path=url) for url in sorted(urls)]

        return self.request(match)

    def read_bytes(self) -> bytes:
        return self.request(lambda fs, path: fs.cat_file(path))

    def fetch_ranges(
        self, fs: Any, path: str, starts: list[int], stops: list[int | None]
    ) -> list[bytes | BaseException]:
        """Ask for several ranges at once, and return each reply or its error."""
        if not _is_async(fs):
            return [fs.cat_file(path, start=a, end=b) for a, b in zip(starts, stops, strict=True)]
        return fs.cat_ranges([path] * len(starts), starts, stops, on_error="return")

    def open(self) -> BinaryIO:
        if (size := self._read_info()["size"]) is None:
            return self.request(lambda fs, path: fs.open(path, "rb", block_size=PART_BYTES))
        return open_ranged(self, size, PART_BYTES)

    @contextmanager
    def ranges(self) -> Iterator[RangeReader]:
        yield RemoteReader(self)

    def make_folder(self) -> None:
        # Object stores have no folders, and would make a bucket.
        self.request(lambda fs, path: _is_async(fs) or fs.makedirs(path, exist_ok=True))

    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        (target := self / name).parent.make_folder()
        head, rest = bytearray(), iter(parts)
        while len(head) < PART_BYTES and (part := next(rest, None)) is not None:
            head += memoryview(part)
        if len(head) < PART_BYTES:
            target._put_whole(bytes(head))
        else:
            parts = itertools.chain([head], rest)
            del head
            target._put_parts(parts)

    def _put_whole(self, data: bytes) -> None:
        if self.request(lambda fs, _: _is_async(fs)):
            self.request(lambda fs, path: fs.pipe_file(path, data))
        else:
            retry_request(self._put_parts, [data])

    def _put_parts(self, parts: Iterable[Any]) -> None:
        file = self.request(
            lambda fs, path: fs.open(path, "wb", block_size=PART_BYTES, autocommit=False)
        )
        try:
            # An error in making a part is not the store's, so only the writing is wrapped.
            for part in parts:
                with self._translate_errors():
                    file.write(memoryview(part))
            with self._translate_errors():
                file.close()
                file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # Otherwise its finalizer would upload what it still holds.
            raise

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.request(self._remove)

    def _remove(self, fs: Any, path: str) -> None:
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

        sizes = {name: stat.size for name, stat in self.files().items()}
        if old := target.files():
            for name in markers_among(old):
                (target / name).remove()
            # What cannot be deleted does no harm if it is about to be replaced, as this job's own
            # earlier copies are. Any other chunk would be read where this store has none.
            with suppress(PermissionError):
                target.remove()
            if left := target.files().keys() - sizes:
                raise PermissionError(
                    f"{len(left):,} old objects of {target} could not be deleted; allow deleting "
                    "them, or save to a new path"
                )
        elif target.exists():
            target.remove()
        last = markers_among(sizes)
        chunks = {name: size for name, size in sizes.items() if name not in last}
        self.copy_to(target, chunks)
        retry_request(target._check_sizes, chunks)
        for name in reversed(last):
            self.copy_to(target, {name: sizes[name]})

    def _check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Azure may answer a request to copy before it has done so."""
        if late := sizes.items() - {(name, stat.size) for name, stat in self.files().items()}:
            raise ConnectionError(f"{len(late):,} objects have not yet been copied to {self}")

    def copy_to(self, target: Self, sizes: Mapping[str, int]) -> None:
        """Copy the files that `sizes` names from below this folder to `target`, in the store."""
        with ThreadPoolExecutor(16, "outcore-request") as pool:  # A failure cancels the rest.
            list(pool.map(lambda name: (self / name)._copy(target / name, sizes[name]), sizes))

    def _copy(self, target: Self, size: int) -> None:
        target.parent.make_folder()
        self.request(lambda fs, path: fs.cp_file(path, target._connect()[1]))


class AzureLocation(RemoteLocation):
    """A blob that adlfs reaches."""

    needs = "adlfs", "azure"

    def fetch_ranges(
        self, fs: Any, path: str, starts: list[int], stops: list[int | None]
    ) -> list[bytes | BaseException]:
        if min(starts) < 0:  # Azure has no ranges that count from the end.
            size = fs.info(path)["size"]
            starts = [max(0, size + start) if start < 0 else start for start in starts]
        return super().fetch_ranges(fs, path, starts, stops)


def _is_async(fs: Any) -> bool:
    """Whether this is the client of an object store. A `dir://` wrapper always claims to be."""
    return fs.async_impl and (not hasattr(fs, "fs") or _is_async(fs.fs))


def describe_fault(error: BaseException) -> OSError:
    """Word a client library's error. Its own text is left out, as it may quote credentials."""
    status = find_status(error) or find_status(error.__cause__)
    if status in (401, 403):
        return PermissionError(f"the server denies access (HTTP {status})")
    if status in (404, 410):
        return FileNotFoundError(f"the server has no such file (HTTP {status})")
    if not status and re.search("Credential|Authentication", type(error).__name__):
        return PermissionError(f"logging in failed ({type(error).__name__})")
    what = f"HTTP {status}" if status else type(error).__name__
    return ConnectionError(f"the server is unavailable ({what})")


def read_stat(info: Mapping[str, Any]) -> Stat:
    """Find a file's size and version among the facts that fsspec gives of it."""
    # Where times are kept to the second, a second write within that second would not show.
    if -1 < (age := time.time() - _find_whole_second(info)) < 1:
        time.sleep(1 - age)
    versions = (info[key] for key in _VERSION_KEYS if info.get(key) is not None)
    return Stat(info["size"], str(next(versions, "")).strip('"'))


def _find_whole_second(info: Mapping[str, Any]) -> float:
    """Return a file's time if HTTP, FTP or SFTP gives it, or else 0."""
    with suppress(ValueError):
        if "Last-Modified" in info:
            return parsedate_to_datetime(info["Last-Modified"]).timestamp()
        if "modify" in info:
            return datetime.strptime(info["modify"], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    changed = info.get("mtime")
    return changed.timestamp() if isinstance(changed, datetime) and not changed.microsecond else 0
