"""The members of a zip file, local or remote, read without keeping it open."""

from __future__ import annotations

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from outcore.base.errors import FormatError
from outcore.base.units import MiB
from outcore.storage.files.location import Location, Stat
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.unchanged import check_unchanged

# A member's own header: its signature, and the lengths of the name and extra field that follow.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1


@dataclass(frozen=True)
class Archive:
    location: Location
    stat: Stat

    @property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        """Of members with one name, the last: writers append to replace."""
        return _directory(self)

    def check_unchanged(self) -> None:
        check_unchanged(self.location, self.stat)

    def is_stored(self, name: str) -> bool:
        return self.members[name].compress_type == zipfile.ZIP_STORED

    def offset(self, name: str) -> int:
        """Where a member's bytes start in the file."""
        member = self.members[name]
        with self._damage_named(), self.location.ranges() as file:
            header = file.read(member.header_offset, _LOCAL_HEADER.size).tobytes()
            signature, *lengths = _LOCAL_HEADER.unpack(header)
            if signature != b"PK\x03\x04" or member.flag_bits & _ENCRYPTED:
                raise zipfile.BadZipFile(f"{name} is damaged or encrypted")
        return member.header_offset + _LOCAL_HEADER.size + sum(lengths)

    @contextmanager
    def open(self, name: str, start: int = 0) -> Iterator[zipfile.ZipExtFile]:
        """A stream from byte `start`, which checks the member's CRC on reaching its end."""
        with self._damage_named(), open_ranged(self.location, self.stat.size) as file:
            file.seek(self.offset(name))
            with zipfile.ZipExtFile(file, "r", self.members[name]) as stream:
                for position in range(0, start, MiB):  # `seek` would hold 16 MiB at a time
                    stream.read(min(MiB, start - position))
                yield stream

    def read(self, name: str, part: slice = slice(None)) -> bytes:
        member = self.members[name]
        span = range(member.file_size)[part]
        if not self.is_stored(name):
            with self.open(name, span.start) as stream:
                return stream.read(len(span))
        with self._damage_named(), self.location.ranges() as file:
            data = file.read(self.offset(name) + span.start, len(span)).tobytes() if span else b""
            if len(span) == member.file_size and zlib.crc32(data) != member.CRC:
                raise zipfile.BadZipFile(f"{name} fails its checksum")
        return data

    @contextmanager
    def _damage_named(self) -> Iterator[None]:
        try:
            yield
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            struct.error,
            EOFError,
            NotImplementedError,
        ) as error:
            raise FormatError(
                f"{self.location} is not a whole, readable zip file ({error}); fetch it again"
            ) from None


@lru_cache(maxsize=4)
def _directory(archive: Archive) -> dict[str, zipfile.ZipInfo]:
    with (
        archive._damage_named(),
        open_ranged(archive.location, archive.stat.size) as file,
        zipfile.ZipFile(file) as opened,
    ):
        return {member.filename: member for member in opened.infolist() if not member.is_dir()}
