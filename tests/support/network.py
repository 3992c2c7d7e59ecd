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
HANG = "hang"
DROP = "drop"
CUT = "cut"
GARBLE = "garble"
LOSE_REPLY = "lose the reply"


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
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        request = Request(self.command, self.path, size, self.headers)
        network.requests.append(request)
        time.sleep(network.delay_s)
        fault = network.fault(request)
        if fault == HANG:
            network.closing.wait()
        if fault in (HANG, DROP) or len(body) < size:
            return self.hang_up()
        if isinstance(fault, int):
            status, headers, content = self.refusal(fault)
        else:
            status, headers, content = self.ask_upstream(body)
        request.status = status
        if fault == LOSE_REPLY:
            return self.hang_up()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if content and self.command != "HEAD":
            half = len(content) // 2
            if fault == CUT:
                content = content[:half]
            elif fault == GARBLE:
                content = content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :]
            self.wfile.write(content)
        self.close_connection = fault == CUT

    def refusal(self, status):
        """Like S3's, it quotes the headers of the request."""
        code = "SlowDown" if status == 503 else "AccessDenied"
        text = f"<Error><Code>{code}</Code>{self.headers}</Error>"
        return status, [("Content-Length", len(text))], text.encode()

    def ask_upstream(self, body):
        if not self.upstream:
            self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        self.upstream.request(self.command, self.path, body, self.headers)
        reply = self.upstream.getresponse()
        content = reply.read()
        headers = [(name, value) for name, value in reply.getheaders() if name != "Transfer-Encoding"]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        return reply.status, headers, content

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Network(ThreadingHTTPServer):
    """A test may set `delay_s`, and `fault`, which is called with each Request and says what happens to it."""

    request_queue_size = 256

    def __init__(self, upstream_port, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http", "https")
        self.requests = []
        self.closing = threading.Event()
        self.heal()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def heal(self):
        self.delay_s = 0
        self.fault = lambda request: None

    def take(self):
        """The requests since the last call."""
        requests = self.requests
        self.requests = []
        return requests

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()
