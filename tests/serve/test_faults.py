"""A fault of ours costs a hit, and nothing is left behind."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from strata_tiers.cli import main
from strata_tiers.tiers.directory import slab_files

from ..support.disks import flip
from ..support.network import Network
from ..support.servers import free_port, is_running
from ..support.waiting import eventually, in_background
from .chats import assert_same, endless, opening, user, went_on


def test_the_engine_is_started_again_after_kill_9(serve):
    first = (proxy := serve()).chat(opening())
    proxy.saved().children()[0].kill()
    assert proxy.chat(went_on(opening(), first)).reused >= first.prompt - 4
    assert "starting it again" in proxy.output()


def test_after_kill_9_of_the_proxy_its_engine_and_its_scratch_files_go(serve):
    (engine,) = (proxy := serve()).children()
    scratch = Path(engine.cmdline()[engine.cmdline().index("--slot-save-path") + 1])
    (scratch / "half a file").touch()
    assert scratch.stat().st_mode & 0o077 == 0 and scratch.parent == Path("/dev/shm")
    proxy.kill()
    eventually(lambda: not is_running(engine) and not list(scratch.parent.glob(f"{scratch.name}*")))


def test_what_a_power_cut_left_goes_at_the_next_start(engine, attach):
    upstream = engine()
    attach(upstream)
    running = list(upstream.slots.iterdir())
    for name in ("strata-scratch-0123.lock", "strata-scratch-0123-7", "theirs"):
        (upstream.slots / name).touch()
    attach(upstream).stop()
    assert set(upstream.slots.iterdir()) == {*running, upstream.slots / "theirs"}


def test_sigterm_saves_even_a_reply_that_is_under_way(serve):
    proxy = serve("dense", "-c 65536", idle=3600, engine_close_s=30)
    with endless(proxy, opening()):
        assert proxy.stop() == 0
    assert proxy.start().chat(opening()).read == 1


@pytest.mark.parametrize("kind", ["not streamed", "resumable"])
def test_sigterm_during_a_reply_that_a_hang_up_does_not_end_at_once_saves_every_slot(each_version, serve, kind):
    proxy = serve("dense", "-np 2 -c 65536", idle=3600, engine_close_s=30)
    first, body = proxy.chat(opening()), {"messages": [user(600, 1)], "ignore_eos": True, "stream": kind == "resumable"}
    in_background(lambda: proxy.request("/v1/chat/completions", body, {"X-Conversation-Id": "c"}).read())
    eventually(lambda: any(slot.get("next_token", [{}])[0].get("n_decoded", 0) > 20 for slot in proxy.call("/slots")))
    assert proxy.stop() == 0 and "ran out" not in proxy.output()
    assert proxy.start().chat(went_on(opening(), first)).reused >= first.prompt - 4
    assert proxy.chat(body["messages"]).read == 1


def test_a_500_loses_no_unsaved_slot(serve):
    first = (proxy := serve(idle=3600)).chat(opening())
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
    assert proxy.request("/v1/chat/completions", {"messages": [*opening(), first.message, image]}).status == 500
    proxy.stop()
    assert proxy.start().chat(went_on(opening(), first)).reused >= first.prompt - 4


def test_a_503_from_props_loses_no_unsaved_slot_and_no_request(engine, proxy):
    upstream = engine("dense", "-np 2")
    with Network(upstream.port) as network:
        served = proxy(["--upstream", network.url, "--slot-dir", upstream.slots], idle=3600)
        firsts = [served.chat(opening())]
        network.fault = lambda request: 503 if request.path == "/props" else None
        firsts.append(served.chat([user(700, 1)]))
        network.heal()
        served.stop()
        served.start()
        for messages, first in zip([opening(), [user(700, 1)]], firsts, strict=True):
            assert served.chat(went_on(messages, first)).reused >= first.prompt - 4
        served.stop()


def test_sigterm_keeps_its_deadline_when_the_engine_hangs(serve):
    (proxy := serve(idle=3600, engine_close_s=1)).chat(opening())
    (engine,) = proxy.children()
    proxy.lines(1)
    engine.suspend()
    assert proxy.stop() == 0 and not is_running(engine)
    assert "ran out before every slot was saved" in proxy.output()


def test_a_disconnect_cancels_the_request_and_keeps_its_prompt(serve):
    proxy = serve("dense", "-c 65536", idle=3600)
    with endless(proxy, opening()):
        queued = in_background(lambda: proxy.chat(opening(1)))
    assert queued.result(60).text and "ended early" in proxy.lines(2)[0]
    assert proxy.chat(opening()).read == 1


def test_a_flipped_bit_shortens_the_hit(serve, engine, directory):
    first = (proxy := serve()).chat(opening())
    proxy.stop()
    flip(slab_files(directory)[1], 6 * 65536 + 99)
    answer = proxy.start().chat(messages := went_on(opening(), first))
    assert 0 < answer.reused < 500 and "damaged" in proxy.lines(1)[0]
    assert_same(answer, engine().chat(messages))


@pytest.mark.parametrize("full", ["the cache's", "the slots'"])
def test_a_full_disk_costs_no_request(small_file_system, engine, proxy, directory, full):
    slots = small_file_system if full == "the slots'" else None
    upstream, plain = engine("dense", ["--slot-save-path", f"{slots}/"] if slots else []), engine()
    if not slots:
        directory.symlink_to(small_file_system)
    served = proxy(["--upstream", upstream.url, "--slot-dir", slots or upstream.slots], idle=3600, ram="4MiB")
    for seed in (0, 1, 2, 0):
        assert_same(served.chat(opening(seed, 1500)), plain.chat(opening(seed, 1500)))
    assert served.stop() == 0 and "cannot" in served.output() and "Traceback" not in served.output("err")
    assert not slots or list(slots.iterdir()) == []


@pytest.mark.parametrize("flags", ["-np 3", "-np 3 -kvu -c 3072"], ids=["a context each", "one that is too small"])
def test_several_agents_at_once(serve, engine, flags):
    def agent(seed):
        messages, last = opening(seed, 300), None
        for _ in range(3):
            answer = proxy.chat(messages)
            assert not last or answer.reused >= last.prompt - 4
            messages, last = went_on(messages, answer), answer
        return messages[:-2], answer

    proxy, plain = serve("hybrid", flags, idle=0.05), engine("hybrid")
    with ThreadPoolExecutor(5) as pool:
        for messages, answer in pool.map(agent, range(5)):
            assert_same(answer, plain.chat(messages))


def test_an_idle_slot_is_saved_before_a_shared_context_fills(serve):
    proxy, chats = serve("dense", "-np 3 -kvu -c 2048", idle=3600), [[user(800, seed)] for seed in range(3)]
    first, *_ = [proxy.chat(messages) for messages in chats]
    assert proxy.chat(went_on(chats[0], first)).reused >= first.prompt - 4


def test_a_reply_in_one_slot_holds_up_no_other_and_is_not_held_up_by_a_save(serve):
    proxy = serve("dense", "-np 2 -c 65536")
    with endless(proxy, [user(50)]):
        first = proxy.chat(opening(1))
        assert proxy.chat(went_on(opening(1), first)).reused >= first.prompt - 4
        assert (
            proxy.metrics()["strata_unsaved_slots"] == 2
            and proxy.metrics()['strata_tier_used_bytes{tier="ram"}'] <= 65536
        )


def test_wrong_flags_of_a_running_engine_are_named(engine, attach, proxy, tmp_path):
    upstream = engine("dense", "-cram 100")
    assert "add --cache-ram 0" in attach(upstream).output()
    (folder := tmp_path / "another").mkdir()
    elsewhere = proxy(["--upstream", upstream.url, "--slot-dir", folder])
    assert elsewhere.chat(opening()).text and "--slot-dir" in elsewhere.lines(1)[0]
    assert "remove --no-slots" in attach(engine("dense", "--no-slots")).output()
    upstream.kill()
    del upstream.command[(at := upstream.command.index("--slot-save-path")) : at + 2]
    assert "--slot-save-path" in attach(upstream.start()).output()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give the engine's command"),
        (["--upstream", "127.0.0.1:1"], "both --upstream and --slot-dir"),
        (["--upstream", "ftp://x", "--slot-dir", "."], "not an address"),
        (["--upstream", "127.0.0.1:1", "--slot-dir", "nowhere"], "not a folder"),
        (["--upstream", "127.0.0.1:1", "--slot-dir", "/"], "which the engine manages"),
        (["--disk", "lots", "--", "llama-server"], "lots"),
    ],
)
def test_mistakes_in_the_options(directory, capsys, words, message):
    assert main(["serve", "--cache-dir", str(directory), *words]) and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "cannot start no-such-program"),
        (["llama-server", "--port", "http"], "--port must be a number"),
        (
            ["llama-server", "--ssl-key-file", "none", "--ssl-cert-file", "none"],
            "cannot use the engine's --ssl-key-file",
        ),
        ([sys.executable, "-c", "exit('no model')"], "ended with code 1 before it was ready"),
    ],
)
def test_an_engine_that_cannot_start(directory, command, message):
    words = ["serve", "--cache-dir", directory, "--port", str(free_port()), "--", *command]
    result = subprocess.run([sys.executable, "-m", "strata_tiers", *words], capture_output=True, text=True, check=False)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
