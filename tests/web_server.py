"""A web server on loopback, whose behaviour a test can change."""

import functools
import http.server
import threading
from contextlib import contextmanager


class IgnoresRanges(http.server.SimpleHTTPRequestHandler):
    """What `python -m http.server` runs."""

    def log_message(self, *arguments):
        pass


class HonoursRanges(IgnoresRanges):
    shift = missing = 0

    def do_GET(self):
        # Like a server that compresses, it ignores the range unless told to send the plain bytes.
        if "Range" not in self.headers or self.headers["Accept-Encoding"] != "identity":
            return super().do_GET()
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = slice(int(first), int(last) + 1) if first else slice(-int(last), None)
        if not (span := range(len(data))[part]):
            return self.send_error(416)
        start, stop = span.start - self.shift, span.stop - self.shift - self.missing
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        self.wfile.write(data[start:stop])


@contextmanager
def serve_folder(folder, handler=HonoursRanges, **settings):
    """Gives the server's URL. `settings` become attributes of the handler."""
    handler = functools.partial(type("Handler", (handler,), settings), directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
