"""Nobody holds up anybody else. Each test would hang, or run into its timeout, if one did."""

import http.client
import json
import resource
import socket
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from ..support.waiting import eventually, in_background, returns
from .chats import endless, opening, raw, user, went_on

ENDLESS = "-c 65536"


def posted(server, path, body, *, without_last_byte=False, receive_buffer=None):
    """The connection of a request, from which nothing has been read."""
    connection, content = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60), json.dumps(body).encode()
    connection.sock = socket.socket()
    if receive_buffer:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.sock.settimeout(60)
    connection.sock.connect(("127.0.0.1", server.port))
    connection.request("POST", path, content[:-1] if without_last_byte else content, {"Content-Length": len(content)})
    return closing(connection)


def is_generating(server):
    return any(slot["is_processing"] for slot in server.call("/slots"))


def test_a_client_that_stops_reading_holds_no_slot_and_loses_nothing(serve):
    proxy = serve()
    body = {"messages": [user(9)], "stream": True, "max_tokens": 500, "ignore_eos": True, "top_logprobs": 250}
    with posted(proxy, "/v1/chat/completions", body | {"logprobs": True}, receive_buffer=4096) as stalled:
        response = stalled.getresponse()
        assert returns(lambda: proxy.chat(opening())).text
        content = response.read()
    assert len(content) > 6 << 20, "more than the kernel would buffer"
    assert content.count(b"data: ") > 500 and content.endswith(b"data: [DONE]\n\n")


def test_a_client_that_gives_up_on_a_reply_that_is_not_streamed_cancels_it(each_version, serve):
    proxy = serve("dense", ENDLESS)
    with posted(proxy, "/v1/chat/completions", {"messages": opening(), "ignore_eos": True}):
        eventually(lambda: is_generating(proxy))
    assert returns(lambda: proxy.chat(opening(1))).text


def test_requests_that_the_engine_refuses_get_its_answer_while_every_slot_is_busy(engine, attach):
    proxy, plain = attach(engine("dense", ENDLESS)), engine()
    bodies = [b"{", b"[]", {"model": "m"}, {"messages": 7}, {"messages": [{"role": "user", "content": 1}]}]
    handshake = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    handshake["Sec-WebSocket-Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
    with endless(proxy, opening()):
        for body in bodies:
            ours, theirs = (server.request("/v1/chat/completions", body) for server in (proxy, plain))
            assert (ours.status, ours.read()) == (theirs.status, theirs.read())
        ours, theirs = (raw(server, "GET", "/socket", headers=handshake) for server in (proxy, plain))
        assert (ours.status, ours.read()) == (404, theirs.read())
        assert is_generating(proxy)


def test_a_request_that_cannot_name_its_slot_runs_beside_a_chat_and_costs_it_nothing(serve):
    proxy = serve("dense", f"-np 3 {ENDLESS}", idle=3600)
    with endless(proxy, opening()):
        reply = returns(lambda: proxy.call("/v1/chat/completions", {"messages": [user(50)], "n": 2, "max_tokens": 2}))
        assert len(reply["choices"]) == 2 and is_generating(proxy)
    proxy.lines(2)
    proxy.stop()
    assert proxy.start().chat(opening()).read == 1


def test_a_stream_that_has_to_wait_gets_headers_and_pings_unless_it_will_be_refused(serve):
    proxy, path = serve("dense", "-c 32768"), "/v1/chat/completions"
    body, origin = {"messages": opening(1), "stream": True, "max_tokens": 2}, {"Origin": "http://localhost:3000"}
    with endless(proxy, opening()):
        too_long = in_background(lambda: proxy.request(path, body | {"messages": [user(33_000)]}))
        bad_field = in_background(lambda: proxy.request(path, body | {"dry_sequence_breakers": []}))
        response = proxy.request(path, body | {"sse_ping_interval": 1}, origin)
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        assert response.headers["access-control-allow-origin"] == origin["Origin"]
        assert response.read(6) == b":\n\n:\n\n" and not too_long.done()
    assert response.read().endswith(b"data: [DONE]\n\n")
    assert too_long.result(60).status == 400
    assert b'data: {"error":{"code":400' in bad_field.result(60).read()


def test_a_resumable_stream_outlives_its_connection(version_4, serve):
    proxy, body = serve(), {"messages": opening(), "stream": True, "max_tokens": 300, "ignore_eos": True}
    with proxy.request("/v1/chat/completions", body, {"X-Conversation-Id": "c"}) as response:
        response.readline()
    assert proxy.request("/v1/stream?conv_id=c&from=0").read().endswith(b"data: [DONE]\n\n")
    assert "ended early" not in proxy.lines(1)[0]


@pytest.mark.slow
def test_700_requests_at_once_with_1024_descriptors(serve):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    proxy = serve("dense", "-np 2", idle=3600)
    first = proxy.chat(opening())
    proxy.stop()
    proxy.command[:0] = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
    proxy.start()
    with ExitStack() as stack:
        body = {"prompt": "hello", "n_predict": 1}
        connections = [
            stack.enter_context(posted(proxy, "/completion", body, without_last_byte=True)) for _ in range(700)
        ]
        for connection in connections:
            connection.send(b"}")
        assert Counter(connection.getresponse().status for connection in connections) == {200: 700}
    assert proxy.chat(went_on(opening(), first)).reused >= first.prompt - 4
