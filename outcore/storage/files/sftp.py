"""Files on an SFTP server, which has folders and can rename, as a disk can.

paramiko is called directly where fsspec would take a lost connection for a missing file.
"""

from __future__ import annotations

import stat
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from outcore.base.extras import require
from outcore.storage.files.location import PARTIAL_SUFFIX, Stat
from outcore.storage.files.remote import RemoteLocation, read_stat

_SILENT_SECONDS = 60


class SftpLocation(RemoteLocation):
    """A URL that starts with sftp or ssh."""

    def _open_filesystem(self) -> tuple[Any, str]:
        paramiko = require("paramiko", "sftp", f"Opening {self}")
        from outcore.storage.files.ssh import CheckedSftpFileSystem as Client

        options = Client._get_kwargs_from_urls(self.path) | dict(self.options)
        options |= options.pop(self.path.partition(":")[0], {})  # fsspec allows this nesting.
        try:
            fs = Client(**options)
        except paramiko.BadHostKeyException as error:
            raise PermissionError(
                f"the host's key ({error.key.fingerprint}) is not the one in known_hosts, so no "
                "login was sent; if the host has really changed its key, replace the old one there"
            ) from None
        except paramiko.AuthenticationException as error:
            raise PermissionError(f"logging in failed ({type(error).__name__})") from None
        fs.ftp.get_channel().settimeout(_SILENT_SECONDS)
        return fs, fs._strip_protocol(self.path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with super()._translate_errors():
                yield
        except OSError as error:
            if not isinstance(error, FileNotFoundError | PermissionError):
                from outcore.storage.files.ssh import CheckedSftpFileSystem

                CheckedSftpFileSystem.clear_instance_cache()  # It holds the lost connection.
            raise

    def is_file(self) -> bool:
        return self.exists()

    def files(self) -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        with suppress(FileNotFoundError):
            for info in self.request(lambda fs, path: fs.ls(path, detail=True)):
                name = info["name"].rpartition("/")[2]
                if info["type"] != "file" and (self / name).is_folder():
                    below = (self / name).files().items()
                    found |= {f"{name}/{inner}": each for inner, each in below}
                else:
                    found[name] = (
                        read_stat(info) if info["type"] == "file" else (self / name).stat()
                    )
        return found

    def read_bytes(self) -> bytes:
        with self.ranges() as file:
            return file.read(0, self._read_info()["size"]).tobytes()

    def fetch_ranges(
        self, fs: Any, path: str, starts: list[int], stops: list[int | None]
    ) -> list[bytes | BaseException]:
        with fs.ftp.open(path, "rb") as file:
            everything = range(file.stat().st_size)
            spans = [everything[start:stop] for start, stop in zip(starts, stops, strict=True)]
            return [b"".join(file.readv([(s.start, len(s))])) if s else b"" for s in spans]

    def make_folder(self) -> None:
        def make(fs: Any, path: str) -> None:
            if not self.exists():  # Another task may have made it since the last attempt.
                fs.ftp.mkdir(path)

        if not self.exists():
            self.parent.make_folder()
            self.request(make)

    def make_private_folder(self) -> None:
        if not self.exists():
            self.parent.make_folder()
            self.request(lambda fs, path: self.exists() or fs.ftp.mkdir(path, 0o700))

    def inherit_permissions(self, old: Self) -> None:
        mode = old.request(lambda fs, path: fs.ftp.stat(path).st_mode)
        if stat.S_ISDIR(mode):
            self.request(lambda fs, path: fs.ftp.chmod(path, stat.S_IMODE(mode) | stat.S_IRWXU))

    def _put_parts(self, parts: Iterable[Any]) -> None:
        temporary = self.with_suffix(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        try:
            with self._translate_errors():
                (fs, path), size = temporary._connect(), 0
                file = fs.ftp.open(path, "wb")
                file.set_pipelined()
            for part in parts:  # An error in making a part is not the server's.
                with self._translate_errors():
                    file.write(data := bytes(part))
                size += len(data)
            with self._translate_errors():
                file.close()  # paramiko drops the errors of pipelined writes and of closing.
                if fs.ftp.stat(path).st_size != size:
                    raise OSError("the upload was cut short")
                fs.ftp.posix_rename(path, self._connect()[1])
        except BaseException:
            with suppress(OSError):
                temporary.remove()
            raise

    def _remove(self, fs: Any, path: str) -> None:
        if not stat.S_ISDIR(fs.ftp.lstat(path).st_mode):
            fs.ftp.remove(path)
            return
        for name in fs.ftp.listdir(path):
            (self / name).remove()
        self.request(lambda fs, path: fs.ftp.rmdir(path))

    def publish(self, target: Self, aside: Self, markers: Collection[str]) -> None:
        if target.exists():
            target._rename(aside)
        self._rename(target)

    def _rename(self, target: Self) -> None:
        def rename(fs: Any, path: str) -> None:
            try:
                fs.ftp.posix_rename(path, target._connect()[1])
            except FileNotFoundError:
                if not target.exists():  # Otherwise only the reply to an earlier attempt was lost.
                    raise

        self.request(rename)

    def is_published_at(self, target: Self, markers: Collection[str]) -> bool:
        return False  # A rename leaves nothing behind.
