"""An HTTP proxy on loopback that counts requests, and delays, drops and garbles them."""

import http.client
import socket
import ssl
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# What a fault may return, besides None and a status to answer with.
HANG, DROP, CUT, GARBLE, LOSE_REPLY = "hang", "drop", "cut", "garble", "lose the reply"


@dataclass
class Request:
    method: str
    path: str
    size: int
    headers: object
    status: int = 0

    @property
    def is_listing(self):
        return "list-type" in self.path


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):  # The client gave up.
            super().handle()
        if self.upstream:
            self.upstream.close()

    def relay(self):
        network = self.server
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        network.requests.append(request := Request(self.command, self.path, size, self.headers))
        time.sleep(network.delay_s)
        fault = network.fault(request)
        if fault == HANG:
            network.closing.wait()
        if fault in (HANG, DROP) or len(body) < size:
            return self.hang_up()
        if isinstance(fault, int):  # Like S3, it quotes what it was sent.
            content = f"<Error><Code>{'SlowDown' if fault == 503 else 'AccessDenied'}</Code>{self.headers}</Error>"
            status, headers, content = fault, [("Content-Length", len(content))], content.encode()
        else:
            self.upstream = self.upstream or http.client.HTTPConnection("127.0.0.1", network.upstream_port)
            self.upstream.request(self.command, self.path, body, self.headers)
            reply = self.upstream.getresponse()
            status, content = reply.status, reply.read()
            headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
            headers += [("Content-Length", len(content))] * (reply.getheader("Content-Length") is None)
        request.status = status
        if fault == LOSE_REPLY:
            return self.hang_up()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if content and self.command != "HEAD":
            half = len(content) // 2
            flipped = content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :]
            self.wfile.write({CUT: content[:half], GARBLE: flipped}.get(fault, content))
        self.close_connection = fault == CUT

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Network(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream_port, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        if tls:
            self.socket, self.url = tls.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")
        self.requests, self.closing = [], threading.Event()
        self.heal()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def heal(self):
        self.delay_s, self.fault = 0, lambda request: None

    def take(self):
        """The requests since the last call."""
        requests, self.requests = self.requests, []
        return requests

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()
