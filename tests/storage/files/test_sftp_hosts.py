"""No login is sent to an SSH host whose key is not known."""

import socket
import threading
from contextlib import suppress

import pytest

import outcore as oc

paramiko = pytest.importorskip("paramiko")
sftp = pytest.importorskip("fsspec.implementations.sftp")
KEY, OTHER_KEY = (paramiko.ECDSAKey.generate() for _ in range(2))
NO_KEYS = {"allow_agent": False, "look_for_keys": False}


class Host(paramiko.ServerInterface):
    """Notes each password, and refuses it."""

    def __init__(self, listener):
        self.listener, self.port, self.passwords = listener, listener.getsockname()[1], []
        self.url = f"sftp://me:hunter2@127.0.0.1:{self.port}/a.npy"

    def check_auth_password(self, username, password):
        self.passwords.append(password)
        return paramiko.AUTH_FAILED

    def serve(self):
        with suppress(OSError, EOFError):
            transport = paramiko.Transport(self.listener.accept()[0])
            transport.add_server_key(KEY)
            transport.start_server(server=self)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=(host := Host(listener)).serve, daemon=True).start()
        yield host


@pytest.mark.parametrize(
    ("lines", "message", "is_sent"),
    [
        ("", "is not known.*known_hosts", False),
        ("{name} {other}", "is not the one in known_hosts", False),
        ("{name} {key}\n@revoked * {key}", "is not known", False),
        ("{name} {key} a comment", "logging in failed", True),
        ("@cert-authority * {other}\nnot a key\n{hashed} {key}", "logging in failed", True),
    ],
)
def test_only_a_known_host_gets_the_password(lines, message, is_sent, host, tmp_path):
    name = f"[127.0.0.1]:{host.port}"
    key, other = (f"{each.get_name()} {each.get_base64()}" for each in (KEY, OTHER_KEY))
    text = lines.format(name=name, hashed=paramiko.HostKeys.hash_host(name), key=key, other=other)
    (tmp_path / ".ssh" / "known_hosts").write_text(text)
    with pytest.raises(oc.OutcoreError, match=message):
        oc.open(host.url, storage_options=NO_KEYS)
    assert host.passwords == ["hunter2"] * is_sent


@pytest.mark.parametrize("way", ["file", "policy", "chain"])
def test_options_name_the_key_or_trust_any(way, host, tmp_path):
    (tmp_path / "keys").write_text(f"[127.0.0.1]:{host.port} {KEY.get_name()} {KEY.get_base64()}")
    if way == "chain" and not hasattr(sftp, "HOST_KEY_POLICIES"):
        pytest.skip("this fsspec has no host_key_policy")
    trust = NO_KEYS | {"host_key_policy": "auto_add"}
    url, options = {
        "file": (host.url, NO_KEYS | {"known_hosts": tmp_path / "keys"}),
        "policy": (host.url, trust),
        "chain": (f"simplecache::{host.url}", {"sftp": trust}),
    }[way]
    with pytest.raises(oc.OutcoreError, match="Authentication"):
        oc.open(url, storage_options=options)
    assert host.passwords == ["hunter2"]


def test_a_chain_of_urls_is_refused(host):
    with pytest.raises(oc.OutcoreError, match="trusts any host"):
        oc.open(f"simplecache::{host.url}", storage_options={"sftp": NO_KEYS})
    assert not host.passwords
