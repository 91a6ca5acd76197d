"""An HTTP proxy on loopback that counts requests and spoils some."""

import http.client
import http.server
import random
import re
import threading
from contextlib import contextmanager, suppress

FAULTS = 429, 503, "cut"


class Proxy(http.server.ThreadingHTTPServer):
    """`rate` is the share of requests that fail. `seen` lists each one's method, path and bytes."""

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.rate, self.denies_deletes, self.seen, self.faults = 0, False, [], 0
        self.is_down = lambda path: False
        self._random = random.Random(0)

    def draw_fault(self, path):
        if not self.is_down(path) and self._random.random() >= self.rate:
            return None
        self.faults += 1
        return self._random.choice(FAULTS[:2] if self.is_down(path) else FAULTS)

    def handle_error(self, *_):
        """Clients hang up after a fault."""


@contextmanager
def proxy_to(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.draw_fault(self.path)
        if isinstance(fault, int):
            return self.reply(fault, [], b"")
        if self.server.denies_deletes and self.command == "DELETE":
            return self.reply(403, [], b"")
        if self.server.denies_deletes and re.search(r"\?delete", self.path):
            return self.reply(200, [], _deny_each_key(body))
        status, headers, data = self.forward(body)
        self.server.seen.append((self.command, self.path, len(data)))
        self.close_connection |= fault == "cut"
        if fault != "cut" or data:  # Otherwise the server has acted, and its whole reply is lost.
            self.reply(status, headers, data, len(data) // 2 if fault else len(data))

    def forward(self, body):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=60)
        try:
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            upstream.request(self.command, self.path, body or None, headers)
            reply = upstream.getresponse()
            return reply.status, reply.getheaders(), reply.read()
        finally:
            upstream.close()

    def reply(self, status, headers, data, sent=None):
        self.send_response_only(status)
        ours = {"connection", "transfer-encoding", "keep-alive"}
        if self.command != "HEAD":
            ours.add("content-length")
            self.send_header("Content-Length", str(len(data)))
        for name, value in headers:
            if name.lower() not in ours:
                self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(data[:sent])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def _deny_each_key(request):
    """S3 answers a request to delete several objects with 200, even if it deletes none."""
    keys = re.findall(rb"<Key>.*?</Key>", request)
    errors = b"".join(b"<Error>%s<Code>AccessDenied</Code></Error>" % key for key in keys)
    return b"<DeleteResult>%s</DeleteResult>" % errors
