"""The members of a zip file, local or remote, read without keeping it open."""

from __future__ import annotations

import lzma
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from io import SEEK_CUR, BufferedIOBase

from outcore.base.errors import FormatError
from outcore.base.units import KiB, MiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.unchanged import OpenedFile

# A member's own header starts with a signature, and ends with the lengths of two more fields.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_PIECE = 256 * KiB


@dataclass(frozen=True)
class Archive:
    """A zip file as it was when it was opened."""

    file: OpenedFile

    @property
    def location(self) -> Location:
        return self.file.location

    @property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        """The members by name. Writers append to replace, so the last of each name counts."""
        return _read_directory(self)

    def is_stored(self, name: str) -> bool:
        """Whether a member is uncompressed."""
        return self.members[name].compress_type == zipfile.ZIP_STORED

    def offset(self, name: str) -> int:
        """Where a member's bytes start in the file."""
        member = self.members[name]
        with self._name_damage(), self.location.ranges() as file:
            if not 0 <= member.header_offset <= self.file.stat.size - member.compress_size:
                raise zipfile.BadZipFile(f"{name} lies outside the file")
            if self.is_stored(name) and member.file_size != member.compress_size:
                raise zipfile.BadZipFile(f"{name} has two different sizes")
            header = file.read(member.header_offset, _LOCAL_HEADER.size).tobytes()
            signature, *lengths = _LOCAL_HEADER.unpack(header)
            if signature != b"PK\x03\x04" or member.flag_bits & _ENCRYPTED:
                raise zipfile.BadZipFile(f"{name} is damaged or encrypted")
        return member.header_offset + _LOCAL_HEADER.size + sum(lengths)

    @contextmanager
    def open(self, name: str, start: int = 0, is_checked: bool = True) -> Iterator[BufferedIOBase]:
        """A stream from byte `start`, which checks the member's CRC on reaching its end.

        Without that check, the bytes of an uncompressed member before `start` are not read.
        """
        with self._name_damage(), open_ranged(self.location, self.file.stat.size) as file:
            file.seek(self.offset(name))
            if not is_checked and self.is_stored(name):
                file.seek(start, SEEK_CUR)
                yield file
                return
            with zipfile.ZipExtFile(file, "r", self.members[name]) as stream:
                for position in range(0, start, MiB):  # `seek` would hold 16 MiB at a time.
                    stream.read(min(MiB, start - position))
                yield stream

    def verify(self, name: str) -> None:
        """Check a member's CRC, unless this process has done so already."""
        verification = _find_verification(self, name)
        with verification.lock:
            if not verification.is_done:
                with self.open(name) as stream:
                    while stream.read(_PIECE):
                        pass
                verification.is_done = True

    def read(self, name: str, part: slice = slice(None)) -> bytes:
        """Read some or all of a member whose CRC is right."""
        member = self.members[name]
        span = range(member.file_size)[part]
        if len(span) < member.file_size:
            self.verify(name)
        if not self.is_stored(name):
            with self.open(name, span.start) as stream:
                return stream.read(len(span))
        with self._name_damage(), self.location.ranges() as file:
            data = file.read(self.offset(name) + span.start, len(span)).tobytes() if span else b""
            if len(span) == member.file_size and zlib.crc32(data) != member.CRC:
                raise zipfile.BadZipFile(f"{name} fails its checksum")
        return data

    @contextmanager
    def _name_damage(self) -> Iterator[None]:
        try:
            yield
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            struct.error,
            EOFError,
            NotImplementedError,
            UnicodeDecodeError,
        ) as error:
            self.file.check()
            raise FormatError(
                f"{self.location} is not a whole, readable zip file ({error}); fetch it again"
            ) from None


@dataclass
class _Verification:
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_done: bool = False


@lru_cache(maxsize=4096)
def _find_verification(archive: Archive, name: str) -> _Verification:
    return _Verification()


@lru_cache(maxsize=4)
def _read_directory(archive: Archive) -> dict[str, zipfile.ZipInfo]:
    with (
        archive._name_damage(),
        open_ranged(archive.location, archive.file.stat.size) as file,
        zipfile.ZipFile(file) as opened,
    ):
        return {each.filename: each for each in opened.infolist() if each.filename[-1:] != "/"}
