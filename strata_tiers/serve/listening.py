"""Where clients reach `serve`."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import ConfigError

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_BACKLOG = 2048


def _is_socket_file(host: str) -> bool:
    """As llama-server reads its --host."""
    return host.endswith(".sock")


@contextmanager
def listener_on(host: str, port: int) -> Iterator[socket.socket]:
    try:
        if _is_socket_file(host):
            listener = socket.create_server(host, family=socket.AF_UNIX, backlog=_BACKLOG)
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
            # Otherwise each token could wait 40 ms for the next.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    try:
        with listener:
            yield listener
    finally:
        if _is_socket_file(host):
            Path(host).unlink(missing_ok=True)


def address_of(host: str, listener: socket.socket, *, has_tls: bool) -> str:
    if _is_socket_file(host):
        return f"unix://{host}"
    name = f"[{host}]" if ":" in host else host
    return f"{'https' if has_tls else 'http'}://{name}:{listener.getsockname()[1]}"
