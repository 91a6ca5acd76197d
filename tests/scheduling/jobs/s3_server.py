"""A real S3 server, SeaweedFS, for the tests and for benchmarks/namespaces.py."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEY, SECRET, BUCKET = "outcore-test-key", "outcore-test-secret-4f1d", "bucket"
# Explicit keys are always given; this also keeps botocore from asking a cloud host for more.
ENVIRONMENT = {"AWS_EC2_METADATA_DISABLED": "true"}


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def s3_server(folder, host="127.0.0.1", ports=None):
    """Gives `storage_options` for a server at `host` that has an empty bucket. Fills `ports`."""
    import s3fs

    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    config = folder / "s3.json"
    config.write_text(json.dumps({"identities": [user | {"actions": ["Admin", "Read", "Write"]}]}))
    names = [
        f"{part}.port{g}" for part in ("master", "volume", "filer", "s3") for g in ("", ".grpc")
    ]
    flags = dict(zip(names, free_ports(len(names)), strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 512,
        "volume.max": 32,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": config,
        "s3.ip.bind": host,
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    if ports is not None:
        ports.update({name: flags[name] for name in names})
    options = {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://{host}:{flags['s3.port']}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"proxies": {}},
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with open(folder / "log", "w") as log:
        # By default the first write waits for seven volumes to be made.
        env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _listens(host, flags["s3.port"]):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"weed did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.1)
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket=BUCKET)
        yield options
    finally:
        server.kill()
        server.wait()
        for part in ("master", "volume", "filer", "s3"):
            port = flags[f"{part}.port.grpc"]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


def _listens(host, port):
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False
