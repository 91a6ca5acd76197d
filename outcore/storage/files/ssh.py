"""fsspec's SFTP client, made to check hosts as `ssh` does. Importing this imports paramiko."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

_KNOWN_HOSTS = "~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts"


class _RefuseUnknown(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        raise PermissionError(
            f"the key of the host {hostname} ({key.fingerprint}) is not known, so no login was "
            "sent; check it and add it to ~/.ssh/known_hosts, as a first `ssh` to the host does, "
            "or name a file that has it with the storage option known_hosts"
        )


_POLICIES = {
    "reject": _RefuseUnknown,
    "auto_add": paramiko.AutoAddPolicy,
    "warning": paramiko.WarningPolicy,
}


class CheckedSftpFileSystem(SFTPFileSystem):
    """fsspec's own class reads no list of known hosts, and trusts every key."""

    def __init__(
        self, host: str, known_hosts: Any = None, host_key_policy: Any = "reject", **options: Any
    ) -> None:
        if isinstance(host_key_policy, str) and host_key_policy not in _POLICIES:
            raise ValueError(f"host_key_policy must be one of {', '.join(_POLICIES)}")
        self._policy = _POLICIES.get(host_key_policy, host_key_policy)
        self._files = _KNOWN_HOSTS if known_hosts is None else (known_hosts,)
        super().__init__(host, **options)

    def _connect(self) -> None:
        self.client = paramiko.SSHClient()
        for entry in _read_known_hosts(self._files):
            for name in entry.hostnames:
                self.client.get_host_keys().add(name, entry.key.get_name(), entry.key)
        self.client.set_missing_host_key_policy(self._policy)
        try:
            self.client.connect(self.host, **self.ssh_kwargs)
            self.ftp = self.client.open_sftp()
        except BaseException:
            self.client.close()
            raise


def _read_known_hosts(paths: tuple[Any, ...]) -> list[HostKeyEntry]:
    """paramiko's own reader fails at a line with a marker, such as @cert-authority or @revoked."""
    lines: list[list[str]] = []
    for path in map(os.path.expanduser, paths):
        with suppress(FileNotFoundError), open(path, errors="replace") as file:
            lines += [words for line in file if len(words := line.split()) > 2]
    revoked = {key for words in lines if words[0] == "@revoked" for key in words[3:4]}
    entries = []
    for hosts, kind, key, *_ in lines:
        if hosts[0] not in "#@" and key not in revoked:
            with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
                entries.append(HostKeyEntry.from_line(f"{hosts} {kind} {key}"))
    return list(filter(None, entries))
