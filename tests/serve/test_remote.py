"""A conversation that one `serve` began goes on under another, whose directory is empty."""

import pytest

from ..support import servers
from ..support.network import HANG
from .chats import SYSTEM, assert_same, opening, went_on
from .test_rows import with_pictures


@pytest.fixture
def machine(bucket, tmp_path):
    return lambda name, **more: (
        {"directory": str(tmp_path / name), "remote": bucket.url, "remote_min_tokens": 32} | more
    )


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_two_machines_take_turns(machine, serve, engine, kind):
    proxies, plain = [serve(kind, **machine(name)) for name in ("one", "two")], engine(kind)
    messages, previous = opening(), None
    for turn in range(3):
        answer = (proxy := proxies[turn % 2]).chat(messages)
        assert_same(answer, plain.chat(messages))
        if previous:
            assert answer.reused >= previous.prompt - 4 and "from remote" in proxy.lines(1 + turn // 2)[-1]
        messages, previous = went_on(messages, answer, 200), answer
        proxy.saved()
    assert proxies[1].metrics()['strata_requests_total{source="remote"}'] == 1
    assert "Shared through s3://" in proxies[1].request("/strata").read().decode()
    assert serve(kind, **machine("three")).chat(opening(1)).reused >= len(SYSTEM["content"])


def test_images_go_too(version_4, machine, serve, models):
    flags, messages = ["--mmproj", models("projector")], with_pictures("red", "blue")
    first = (one := serve("dense", flags, **machine("one"))).chat(messages)
    one.stop()
    assert serve("dense", flags, **machine("two")).chat(went_on(messages, first)).reused >= first.prompt - 4


def test_whole_files_go_too_and_only_the_newest_stays(bucket, machine, strata, attach):
    proxies, plain, messages = (
        [attach(strata(file_version=2), **machine(name)) for name in ("one", "two")],
        strata(),
        opening(),
    )
    for turn in range(4):
        answer = (proxy := proxies[turn % 2]).chat(messages)
        assert answer.text == plain.chat(messages).text and (turn == 0 or answer.read < 280)
        messages = went_on(messages, answer, 200)
        proxy.saved()
    assert [proxy.stop() for proxy in proxies] == [0, 0] and len(bucket.sizes("values")) == 1


def test_stratas_rows_go_too(machine, strata, attach):
    proxies, plain, messages = [attach(strata(), **machine(name)) for name in ("one", "two")], strata(), opening()
    for turn in range(4):
        answer = (proxy := proxies[turn % 2]).chat(messages)
        assert answer.text == plain.chat(messages).text and (turn == 0 or answer.read < 480)
        messages = went_on(messages, answer, 400)
        proxy.saved()
    assert "from remote" in proxies[1].lines(2)[1] and "whole files" not in proxies[0].output()


def test_a_file_that_one_engine_refuses_stays_for_the_others(bucket, machine, strata, attach):
    first = attach(strata(), **machine("one"))
    answer = first.chat(opening())
    first.stop()
    refusing = attach(strata(page_tokens=8), **machine("two"))
    assert refusing.chat(went_on(opening(), answer, 200)).reused == 0 and "config fingerprint" in refusing.lines(1)[0]
    refusing.stop()
    assert attach(strata(), **machine("three")).chat(went_on(opening(), answer, 300)).reused


def test_a_bucket_that_hangs_costs_one_deadline(bucket, machine, serve):
    bucket.network.fault = lambda request: HANG
    proxy = serve(**machine("one", remote_timeout_s=1, engine_close_s=5))
    assert all(proxy.chat(opening(seed)).text for seed in range(3))
    assert "The bucket does not answer" in proxy.request("/strata").read().decode()
    assert proxy.stop() == 0 and "not uploaded: they go after the next start" in proxy.output()


@pytest.mark.slow
def test_smollm2(bucket, program, started, tmp_path):
    from bench.serve import convert_smollm2

    def serve(name):
        options = ["--cache-dir", tmp_path / name, "--remote", bucket.url, "--idle", 0, "--"]
        started.append(servers.Proxy([*options, program, *flags], tmp_path))
        return started[-1].start()

    flags = [*servers.ENGINE_FLAGS, "-m", convert_smollm2(tmp_path / "smollm2.gguf"), "-c", 2048, "-np", 1]
    log = " ".join(f"On day {day} the tide rose {day * 7 % 13} feet." for day in range(30))
    messages = [{"role": "user", "content": f"The ship is called Heron. {log} What is this log about?"}]
    messages += [(first := (one := serve("one")).chat(messages)).message, {"role": "user", "content": "Name the ship."}]
    moved = (one.saved() and serve("two")).chat(messages)
    stayed = one.chat(messages)
    assert (moved.text, moved.reused, moved.logprobs) == (stayed.text, stayed.reused, stayed.logprobs)
    assert moved.reused >= first.prompt > 300 and "from remote" in started[-1].lines(1)[0]
