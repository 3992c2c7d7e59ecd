"""What passes through, what does not, and what one key may learn of another."""

import asyncio
import base64
import gzip
import json
import threading

import aiohttp
import psutil
import pytest
from aiohttp import web

from strata_tiers.config import limits

from ..support.servers import free_port, text
from .chats import INFILL_FLAGS, SYSTEM, opening, raw, went_on

PAGE = gzip.compress(b"<html>the engine's own</html>")


@pytest.fixture
def echoed(proxy, tmp_path):
    """A proxy in front of a server that is no engine, and that says what it was sent."""

    async def echo(request):
        if request.path in ("/props", "/slots/0"):
            raise web.HTTPNotFound
        if (socket := web.WebSocketResponse(protocols=["realtime"])).can_prepare(request):
            await socket.prepare(request)
            async for message in socket:
                await socket.send_str(f"{request.headers['x-mine']} {message.data!r}")
            return socket
        if request.path == "/":
            headers = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/x")]
            return web.Response(body=PAGE, status=307, headers=headers)
        seen = {"method": request.method, "target": request.raw_path, "body": (await request.read()).decode("latin-1")}
        return web.json_response(seen | {"headers": {name.lower(): value for name, value in request.headers.items()}})

    loop, port = asyncio.new_event_loop(), free_port()
    (application := web.Application()).router.add_route("*", "/{path:.*}", echo)
    loop.run_until_complete((runner := web.AppRunner(application)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    (slots := tmp_path / "slots").mkdir()
    yield proxy(["--upstream", f"127.0.0.1:{port}", "--slot-dir", slots])
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)


def test_methods_targets_headers_and_bodies_pass_unchanged(echoed):
    for method, target, body in [("PUT", "/a%2Fb//c?x=%20&x=+", b"\xff\0"), ("POST", "/v1/chat/completions", b"{bad")]:
        seen = echoed.call(target, body, method=method, headers={"X-Mine": "1", "Content-Type": "a/b"})
        assert (seen["method"], seen["target"], seen["body"]) == (method, target, body.decode("latin-1"))
        assert (seen["headers"]["x-mine"], seen["headers"]["host"]) == ("1", f"127.0.0.1:{echoed.port}")
        assert seen["headers"].keys() == {
            "x-mine",
            "host",
            "content-type",
            "content-length",
            "user-agent",
            "accept-encoding",
            "connection",
        }
    response = raw(echoed, "GET", "/")
    assert (response.status, response.read(), response.headers.get_all("set-cookie")) == (307, PAGE, ["a=1", "b=2"])
    assert len(response.headers.get_all("server") + response.headers.get_all("date")) == 2


def test_a_websocket_passes(echoed):
    async def talk():
        options = {"headers": {"X-Mine": "1"}, "protocols": ["realtime"]}
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{echoed.url}/v1/realtime", **options) as socket,
        ):
            await socket.send_str("a")
            await socket.send_bytes(b"b")
            return socket.protocol, await socket.receive_str(), await socket.receive_str()

    assert asyncio.run(talk()) == ("realtime", "1 'a'", "1 b'b'")


def test_slot_actions_large_bodies_and_foreign_host_names_are_refused(echoed, strata, attach):
    cached = attach(strata())
    for target in (
        "/slots/0?action=save",
        "/%73lots/0?action=erase",
        "//slots/0",
        "/upstream/m/slots/0",
        "/slots%2F0",
        "/%u0073lots/0",
    ):
        assert raw(cached, "POST", target, b"{}").status == 403
    response = raw(echoed, "POST", "/v1/messages", b"{", {"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    assert response.status == 413 and b"100 MiB" in response.read()
    for host, status in [("rebound.example", 403), ("localhost:1", 200), ("[::1]:1", 200)]:
        assert raw(echoed, "GET", "/strata", headers={"Host": host}).status == status
    listening = [
        each.laddr.ip for each in psutil.Process(echoed.process.pid).net_connections() if each.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]


def test_the_engines_own_answers_are_the_same_through_it(engine, attach):
    upstream = engine("dense", "--ui --embeddings --pooling mean")
    proxy = attach(upstream)
    requests = [("/", None), ("/v1/models", None), ("/nowhere", None), ("/tokenize", {"content": "é"})]
    requests += [("/v1/chat/completions", body) for body in ({"messages": 7}, b"[", {"messages": [{"content": 1}]})]
    for path, body in [*requests, ("/v1/embeddings", {"input": "a"})]:
        ours, theirs = (server.request(path, body, {"Accept-Encoding": "gzip"}) for server in (proxy, upstream))
        assert (ours.status, ours.headers["content-type"]) == (theirs.status, theirs.headers["content-type"])
        assert ours.read() == theirs.read() or path == "/v1/models"


def test_a_request_that_is_not_cached_costs_no_conversation(serve):
    first = (proxy := serve("dense", "-np 2", idle=3600)).chat(opening())
    assert len(proxy.call("/v1/chat/completions", {"messages": opening(1), "n": 2, "max_tokens": 2})["choices"]) == 2
    assert proxy.request("/v1/chat/completions", {"messages": opening(2, 9000)}).status == 400
    assert proxy.chat(went_on(opening(), first)).reused >= first.prompt - 4
    assert "several replies" in proxy.lines(2)[1]


def test_a_post_that_the_engine_does_not_know_touches_no_slot(serve):
    first = (proxy := serve(idle=3600)).chat(opening())
    assert proxy.request("/api/telemetry", {}).status == 404
    assert proxy.metrics()["strata_unsaved_slots"] == 1
    assert proxy.chat(went_on(opening(), first)).reused >= first.prompt - 4 and "from the slot" in proxy.lines(2)[1]


def test_an_editors_infills_and_a_chat_each_keep_their_slot(serve):
    proxy, messages = serve("dense", [*INFILL_FLAGS, "-np", 2], idle=3600), opening()
    for turn in range(3):
        body = {"input_prefix": text(500) + "x" * turn, "input_suffix": "", "n_predict": 2}
        assert (proxy.call("/infill", body)["timings"]["cache_n"] >= 500) == (turn > 0)
        messages = went_on(messages, proxy.chat(messages))
    assert "from the slot" in proxy.lines(6)[5] and proxy.metrics()["strata_restored_tokens_total"] == 0


def test_no_spelling_of_a_path_or_a_key_gets_at_another_keys_tokens(each_version, serve):
    proxy = serve("dense", [*INFILL_FLAGS, "--api-key", "one,clé"], key="one")
    body = {"prompt": text(300), "input_prefix": text(300), "input_suffix": "", "n_predict": 1}
    other, reused = {"Authorization": "Bearer clé".encode()}, {}
    for target in ["/completion", "/completion#/control", "/%u0063ompletion", "/%63ompletion?/tokenize", "/infill"]:
        body["prompt"] = body["input_prefix"] = text(300, target)
        proxy.call("/infill" if target == "/infill" else "/completion", body)
        assert proxy.request("/v1/infill", body).status == 404
        response = raw(proxy, "POST", target, json.dumps(body), other)
        reused[target] = json.load(response)["timings"]["cache_n"] if response.status == 200 else response.status
    assert reused.pop("/completion#/control") in (0, 400), "version 4 refuses a # itself"
    assert set(reused.values()) == {0}
    assert json.load(raw(proxy, "POST", "/completion", json.dumps(body), other))["timings"]["cache_n"] < 10
    assert json.load(raw(proxy, "POST", "/completion", json.dumps(body), other))["timings"]["cache_n"] == 299


def test_a_wrong_key_is_refused_before_its_body_has_come(engine, attach):
    proxy = attach(upstream := engine("dense", "--api-key right", key="right"), key="right")
    headers = {"Authorization": "Bearer wrong", "Origin": "http://localhost:3000"}
    ours = raw(proxy, "POST", "/v1/chat/completions", b"{", headers | {"Content-Length": str(20 << 20)})
    theirs = raw(upstream, "POST", "/v1/chat/completions", b"{}", headers)
    assert (ours.status, ours.read()) == (401, theirs.read())
    assert ours.headers["access-control-allow-origin"] == theirs.headers["access-control-allow-origin"]


@pytest.mark.parametrize("flags", ["", "-np 2"])
def test_keys_share_nothing(serve, flags):
    proxy = serve("dense", f"--api-key one,two {flags}", key="one")
    two = {"Authorization": "", "X-Api-Key": "two"}
    first = proxy.chat(opening())
    assert proxy.saved().chat(opening(1), headers=two, n_cache_reuse=8).reused == 0
    assert proxy.chat(opening(), headers=two).reused == 0
    assert proxy.chat(went_on(opening(), first)).reused >= first.prompt - 4
    proxy.chat([SYSTEM, {"role": "user", "content": "PRIVATE"}])
    proxy.lines(5)
    password = {"Authorization": "Basic " + base64.b64encode(b"anyone:two").decode()}
    assert [b"PRIVATE" in proxy.request("/strata", headers=each).read() for each in ({}, two, password)] == [
        True,
        False,
        False,
    ]
    for path, body in [("/strata", None), ("/strata/metrics", None), ("/v1/chat/completions", {"messages": opening()})]:
        assert {proxy.request(path, body, {"Authorization": key}).status for key in ("", "Bearer three")} == {401}
