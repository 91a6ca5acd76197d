"""A proxy on loopback that holds each request back, as the way to a distant store does."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing import get_context


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.is_answered = True
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            for each in (self.request, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self.forward, args=(upstream, self.request))
            replies.start()
            self.forward(self.request, upstream)
            replies.join()

    def forward(self, source, target):
        buffer = memoryview(bytearray(2**20))
        with suppress(OSError):
            while size := source.recv_into(buffer):
                # The first bytes that the client sends after a reply begin a new request.
                is_new = source is self.request and self.is_answered
                self.is_answered = source is not self.request
                if is_new:
                    time.sleep(self.server.seconds)
                target.sendall(buffer[:size])
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def _serve(target, seconds, ports):
    socketserver.ThreadingTCPServer.request_queue_size = 128
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Connection) as server:
        server.target, server.seconds, server.daemon_threads = target, seconds, True
        ports.put(server.server_address[1])
        server.serve_forever()


@contextmanager
def slow_link(port, seconds):
    """Gives a port that leads to `port` on loopback, with a delay of `seconds` a request."""
    context = get_context("spawn")
    ports = context.Queue()
    process = context.Process(target=_serve, args=(port, seconds, ports), daemon=True)
    process.start()
    try:
        yield ports.get(timeout=60)
    finally:
        process.kill()
