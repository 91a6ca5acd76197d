"""gs:// URLs, through gcsfs and a stand-in for Google's JSON API on loopback."""

import http.server
import json
import os
import zlib
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pytest
from web_server import serve_folder

import outcore as oc

# gcsfs then makes no gRPC calls, which the stand-in does not speak.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


class Bucket(http.server.SimpleHTTPRequestHandler):
    """One bucket of `objects`. It answers everything with the status in `refusals`, if any."""

    def log_message(self, *arguments):
        pass

    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        names = [unquote(each) for each in url.path.split("/o/")[1:]]
        if self.refusals:
            status, reply = self.refusals[0], {"error": {"message": "No access."}}
        elif url.path.startswith("/upload"):
            status, reply = 200, self.upload(body)
        elif not names:
            status, reply = 200, self.list_objects(**dict(parse_qsl(url.query)))
        elif (name := names[0].partition("/rewriteTo/")[0]) not in self.objects:
            status, reply = 404, {}
        elif self.command == "DELETE":
            status, reply = 200, self.objects.pop(name)[:0]
        elif self.command == "POST":
            self.objects[names[1]] = self.objects[name]
            status, reply = 200, {"done": True}
        else:
            status, reply = 200, self.read(name) if "media" in url.query else self.describe(name)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = answer

    def upload(self, body):
        _, header, data, _ = body.split(f"--{self.headers.get_boundary()}".encode())
        name = json.loads(header.partition(b"\n\n")[2])["name"]
        self.objects[name] = data.partition(b"\n\n")[2][:-1]
        return self.describe(name)

    def read(self, name):
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        stop = int(last) + 1 if first and last else None
        return self.objects[name][int(first) if first else -int(last) : stop]

    def describe(self, name):
        data = self.objects[name]
        return {"name": name, "size": str(len(data)), "etag": str(zlib.crc32(data))}

    def list_objects(self, prefix="", delimiter="\0", **_):
        rests = [
            n[len(prefix) :].partition(delimiter) for n in [*self.objects] if n.startswith(prefix)
        ]
        return {
            "kind": "storage#objects",
            "items": [self.describe(prefix + name) for name, slash, _ in rests if not slash],
            "prefixes": sorted({prefix + name + slash for name, slash, _ in rests if slash}),
        }


@pytest.fixture
def bucket(tmp_path):
    gcsfs = pytest.importorskip("gcsfs")
    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
    state = {"objects": {}, "refusals": []}
    with serve_folder(tmp_path, Bucket, **state) as url:
        yield {"token": "anon", "project": "test", "endpoint_url": url}, *state.values()


def test_a_store_is_saved_replaced_and_read(bucket):
    options, objects, _ = bucket
    access = {"storage_options": options}
    oc.save(np.ones((4, 4)), "gs://bucket/a.zarr", max_tile=2, **access)
    oc.save(np.arange(3.0), "gs://bucket/a.zarr", overwrite=True, **access)
    assert oc.open("gs://bucket/a.zarr", **access).compute().tolist() == [0, 1, 2]
    assert sorted(objects) == ["a.zarr/c/0", "a.zarr/zarr.json"]
    with pytest.raises(FileNotFoundError):
        oc.open("gs://bucket/b.zarr", **access)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_taken_for_an_outage(status, bucket):
    options, _, refusals = bucket
    refusals.append(status)
    with pytest.raises(oc.OutcoreError, match=rf"denies access \(HTTP {status}\)"):
        oc.open("gs://bucket/a.npy", storage_options=options)
