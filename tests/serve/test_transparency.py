"""A command, a client or a container that works with the engine alone works with `serve` too."""

import json
import shutil
import socket
import ssl
import subprocess
import urllib.request

import pytest

from strata_tiers.serve.http.caller import Caller

from ..support.servers import ENGINE_FLAGS, Proxy
from .chats import opening, raw, user, went_on
from .conftest import engine_arguments

ORIGIN = "http://localhost:3000"


@pytest.fixture
def pasted(program, models, started, directory, tmp_path):
    """`serve` with no --port of its own. The engine's flags and environment may name `PORT`."""

    def pasted(flags, environment=None, before=()):
        proxy = Proxy([], tmp_path)
        words = [word.replace("PORT", str(proxy.port)) for word in flags.split()]
        engine = [program, *ENGINE_FLAGS, *engine_arguments(models("dense"), words)]
        proxy.command = [*before, *proxy.command[:4], "--cache-dir", str(directory), "--", *map(str, engine)]
        proxy.environment |= {
            name: value.replace("PORT", str(proxy.port)) for name, value in (environment or {}).items()
        }
        started.append(proxy)
        return proxy.start()

    return pasted


def test_the_engines_host_port_and_slot_folder_become_ours(pasted, tmp_path):
    proxy = pasted(f"--host 127.0.0.1,{tmp_path}/a.sock --port PORT --slot-save-path {tmp_path}/")
    assert proxy.chat(opening()).text and proxy.request("/strata").status == 200
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{tmp_path}/a.sock")
        client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 200")


def test_so_do_its_variables_and_its_prefix_holds(pasted):
    proxy = pasted("", {"LLAMA_ARG_PORT": "PORT", "LLAMA_ARG_API_PREFIX": "/llm"})
    assert proxy.request("/v1/chat/completions", {"messages": opening()}).status == 404
    assert proxy.request("/llm/slots/0?action=erase", {}).status == 403
    proxy.url += "/llm"
    first = proxy.chat(opening())
    proxy.stop()
    assert proxy.start().chat(went_on(opening(), first)).reused >= first.prompt - 4


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on PATH")
def test_so_does_its_certificate(pasted, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    proxy = pasted(f"--port PORT --ssl-key-file {key} --ssl-cert-file {certificate}")
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    assert json.load(client.open(f"https://127.0.0.1:{proxy.port}/health")) == {"status": "ok"}


def test_no_slots_hides_them_from_clients_and_not_from_us(serve, engine):
    proxy, plain = serve("dense", "--no-slots"), engine("dense", "--no-slots")
    ours, theirs = (server.request("/slots") for server in (proxy, plain))
    assert (ours.status, json.load(ours)) == (theirs.status, json.load(theirs))
    assert proxy.call("/props")["endpoint_slots"] is False and "kept as rows" in proxy.output()


def test_null_fields_and_an_offer_of_http_2_are_cached_as_usual(serve):
    proxy = serve()
    nulls = dict.fromkeys(["tools", "tool_choice", "output_config", "extra_params", "system", "id_slot", "n"])
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    for seed, path in enumerate(["/v1/chat/completions", "/v1/messages", "/v1/responses"]):
        body = {
            "messages": [user(300, seed)],
            "input": user(300, seed)["content"],
            "max_tokens": 1,
            "max_output_tokens": 1,
        }
        ignored = {"tools", "tool_choice"} if path == "/v1/responses" else ()  # The engine refuses these there.
        body |= {name: None for name in nulls if name not in ignored}
        assert raw(proxy, "POST", path, json.dumps(body), offer).status == 200
    proxy.saved().restart()
    assert [proxy.chat([user(300, seed)]).read for seed in range(3)] == [1, 1, 1]


def test_our_own_errors_have_the_engines_cors_headers(engine, attach):
    proxy = attach(upstream := engine())
    refused = proxy.request("/slots/0?action=erase", {}, {"Origin": ORIGIN})
    upstream.kill()
    unanswered = proxy.request("/v1/chat/completions", {"messages": opening()}, {"Origin": ORIGIN})
    assert [(each.status, each.headers["access-control-allow-origin"]) for each in (refused, unanswered)] == [
        (403, ORIGIN), (502, ORIGIN),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("address", "host", "origin", "status"),
    [
        ("192.168.1.5", "workshop:8080", "http://workshop:8080", 200),
        ("192.168.1.5", "workshop:8080", "http://stranger", 403),
        ("127.0.0.1", "own-name:8080", "", 200),
        ("127.0.0.1", "stranger:8080", "http://stranger:8080", 403),
    ],
    ids=["over the LAN", "another site over the LAN", "the name given to --host", "DNS rebinding"],
)
def test_the_engines_check_of_host_names_holds_as_if_we_were_not_there(
    version_4, engine, address, host, origin, status
):
    """`address` is ours, to which the client has connected."""
    headers = [(b"host", host.encode()), *([(b"origin", origin.encode())] if origin else [])]
    caller = Caller({"headers": headers, "server": (address, 8080)}, {"own-name"}, is_engine_local=True)
    assert (
        raw(engine("dense", "--cors-origins localhost"), "GET", "/props", None, dict(caller.headers)).status == status
    )


def in_container(script):
    """The words that run a command with mounts of its own, which the script makes."""
    words = ["unshare", "-rm", "sh", "-c", f'{script} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a file system")
    return words


def test_a_state_that_is_larger_than_dev_shm_is_cached(serve):
    proxy = serve("hybrid")
    proxy.stop()
    proxy.command[:0] = in_container("mount -t tmpfs -o size=16k tmpfs /dev/shm")
    first = proxy.start().chat(opening())
    assert proxy.saved().restart().chat(went_on(opening(), first)).reused >= first.prompt - 4
    assert "from disk" in proxy.lines(1)[0]


def test_the_default_ram_tier_follows_a_cgroups_limit_and_needs_no_meminfo(pasted):
    files = {"memory.max": 1 << 30, "memory.current": 0, "memory.stat": "inactive_file 0"}
    files |= {"memory/memory.limit_in_bytes": 1 << 30, "memory/memory.usage_in_bytes": 0, "memory/memory.stat": "a 0"}
    script = (
        "mount --bind /dev/null /proc/meminfo && mount -t tmpfs tmpfs /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory"
    )
    script += "".join(f" && echo {value} >/sys/fs/cgroup/{name}" for name, value in files.items())
    proxy = pasted("--port PORT", before=in_container(script))
    assert 0 < proxy.metrics()['strata_tier_capacity_bytes{tier="ram"}'] <= 1 << 27
    assert proxy.chat(opening()).text and "cannot" not in proxy.saved().output()
