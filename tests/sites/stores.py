"""Real servers, each behind something that injects faults."""

import base64
import getpass
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import fsspec
import pytest
from programs import listens, need, running
from proxy import proxy_to
from s3_server import BUCKET, ENVIRONMENT, free_ports, s3_server


class Store(NamedTuple):
    url: str
    options: dict
    faults: Any  # It has `rate`, `denies_deletes`, `faults` and `reset`, as a Proxy does.
    folder: Path | None = None  # A server that only reads serves this folder.


@contextmanager
def start_s3(folder):
    need("weed")
    with (
        patch.dict("os.environ", ENVIRONMENT),
        s3_server(folder) as options,
        proxy_to(int(options["endpoint_url"].rpartition(":")[2])) as proxy,
    ):
        # botocore's own attempts would hide the faults from outcore.
        config = options["config_kwargs"] | {"retries": {"max_attempts": 0}}
        options |= {"endpoint_url": proxy.url, "config_kwargs": config}
        yield Store(f"s3://{BUCKET}", options, proxy)


@contextmanager
def start_azure(folder):
    pytest.importorskip("adlfs")
    (port,), key = free_ports(1), base64.b64encode(b"outcore-test-key").decode()
    command = [need("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    # Azure's client waits 15 seconds and more between its own attempts.
    backoff = "azure.storage.blob._shared.policies_async.ExponentialRetry.get_backoff_time"
    with (
        patch.dict("os.environ", {"AZURITE_ACCOUNTS": f"test:{key}"}),
        running(command, folder / "log", lambda: listens(port), cwd=folder),
        proxy_to(port) as proxy,
        patch(backoff, return_value=0),
    ):
        text = f"AccountName=test;AccountKey={key};BlobEndpoint={proxy.url}/test"
        options = {"connection_string": f"DefaultEndpointsProtocol=http;{text};"}
        fsspec.filesystem("az", **options).mkdir(BUCKET)
        yield Store(f"az://{BUCKET}", options, proxy)


@contextmanager
def start_http(folder):
    (port,), served = free_ports(1), folder / "served"
    served.mkdir()
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off;"
        f"{temporary} server {{ listen 127.0.0.1:{port}; root {served}; }} }}"
    )
    command = [need("nginx"), "-c", folder / "nginx.conf", "-e", folder / "errors"]
    with running(command, folder / "log", lambda: listens(port)), proxy_to(port) as proxy:
        yield Store(proxy.url, {}, proxy, served)


class SftpFaults:
    """Steers sftp_filter.py."""

    def __init__(self, folder):
        vars(self)["folder"] = folder
        self.reset()

    def reset(self):
        vars(self).update(rate=0, denies_deletes=False)
        (self.folder / "faults").write_bytes(b"")
        self.rate = 0

    def __setattr__(self, name, value):
        vars(self)[name] = value
        (self.folder / "new").write_text(f"{self.rate} {self.denies_deletes:d}")
        (self.folder / "new").replace(self.folder / "rules")

    @property
    def faults(self):
        return (self.folder / "faults").stat().st_size


@contextmanager
def start_sftp(folder):
    pytest.importorskip("paramiko")
    sshd, server = need("sshd", "ssh-keygen"), need("/usr/lib/openssh/sftp-server")
    (port,), faults = free_ports(1), SftpFaults(folder)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    script = Path(__file__).with_name("sftp_filter.py")
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "user.pub",
        "PidFile": "none",
        "StrictModes": "no",
        "PasswordAuthentication": "no",
        "MaxStartups": 100,
        "Subsystem": f"sftp {sys.executable} -S {script} {server} {folder}",
    }
    (folder / "config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
    (folder / "served").mkdir()
    options = {"key_filename": str(folder / "user"), "allow_agent": False, "look_for_keys": False}
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    options["known_hosts"] = str(folder / "known")
    with running([sshd, "-De", "-f", folder / "config"], folder / "log", lambda: listens(port)):
        yield Store(f"sftp://{getpass.getuser()}@127.0.0.1:{port}{folder}/served", options, faults)


STARTERS = {"s3": start_s3, "azure": start_azure, "sftp": start_sftp, "http": start_http}
