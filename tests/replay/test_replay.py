"""`strata-tiers replay`: the formats of traces, a cache's own trace, and what the adaptive policy learns."""

import gzip
import json
import lzma
import random
import tarfile

import pytest

from strata_tiers.blocks.adaptive import Adaptive
from strata_tiers.blocks.policy import Lru
from strata_tiers.replay import hit_rate, optimal_hit_rate
from strata_tiers.replay.traces import TraceRequest, read_trace

from ..support.engine import tokens

# With room for three blocks, LRU finds 0, 1, 2 and 1 of these, and the optimum 0, 1, 2 and 2.
PROMPTS = [[1, 2, 3], [1, 4], [1, 2, 5], [1, 4]]
LINES = "".join(
    json.dumps({"timestamp": 1000 * at, "hash_ids": ids}) + "\r\n" for at, ids in enumerate(PROMPTS)
).encode()


@pytest.mark.parametrize("encode", [bytes, gzip.compress, lzma.compress, lambda data: b"\xef\xbb\xbf" + data])
def test_json_lines(run, tmp_path, encode):
    (tmp_path / "trace").write_bytes(encode(LINES))
    assert run("replay", tmp_path / "trace", "--capacity-tokens", 3 * 512)["hit_rate"] == 0.4


def test_several_capacities_are_plotted_beside_lru_and_the_optimum(run, tmp_path):
    (tmp_path / "trace").write_bytes(LINES)
    report = run(
        "replay", tmp_path / "trace", "--capacity-tokens=1536,1M", "--policy=adaptive", "--plot", tmp_path / "a.png"
    )
    assert [(each["lru"], each["optimum"]) for each in report["results"]] == [(0.4, 0.5), (0.5, 0.5)]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_per_conversation_has_ids_and_subagent_clocks_of_its_own(run, tmp_path):
    subagent = {"type": "subagent", "t": 10, "requests": [{"t": 0, "hash_ids": [7, 8]}]}
    requests = [{"t": 1, "hash_ids": [1, 2]}, {"t": 2, "hash_ids": [1, 2]}, subagent, {"t": 11, "hash_ids": [7, 8]}]
    folder = tmp_path / "traces"
    folder.mkdir()
    (folder / "a.json").write_text(json.dumps({"requests": requests}, indent=1))
    (folder / "b.json").write_text(json.dumps({"requests": [{"t": 12, "hash_ids": [7, 8]}]}))
    with tarfile.open(tmp_path / "all.tar.xz", "w:xz") as archive:
        archive.add(folder, "traces")
    for path in (folder, tmp_path / "all.tar.xz"):
        assert run("replay", path, "--capacity-tokens", 128)["hit_rate"] == 0.4


def test_bailians_ids_are_of_16_tokens_and_its_times_in_seconds(run, tmp_path):
    rows = [
        {"chat_id": 20 * turn + chat, "parent_chat_id": chat if turn else -1, "timestamp": 30.5 * turn + chat}
        | {"input_length": 640, "hash_ids": list(range(40 * chat, 40 * chat + 40))}
        for turn in range(2)
        for chat in range(20)
    ]
    path = tmp_path / "trace"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert run("replay", path, "--capacity-tokens", 16000)["hit_rate"] == 0.5
    assert read_trace(path).requests[-1].at_s == 49.5


@pytest.mark.parametrize("first", [0, 100, 100.5])
def test_a_subagents_times_may_count_from_its_start_or_the_files(tmp_path, first):
    agent = {"t": 100, "requests": [{"t": first + at, "hash_ids": [1]} for at in (0, 7)]}
    path = tmp_path / "trace"
    path.write_text(json.dumps({"requests": [agent]}))
    assert [int(request.at_s) for request in read_trace(path).requests] == [100, 107]


def test_another_block_size_must_be_given(run, tmp_path):
    path = tmp_path / "trace"
    path.write_text('{"timestamp": 1, "input_length": 640, "hash_ids": [1, 2, 3, 4, 5]}')
    assert "give --block-tokens" in run("replay", path, "--capacity-tokens", 640, code=1)["error"]
    assert run("replay", path, "--capacity-tokens", 640, "--block-tokens", 128)["block_tokens"] == 128


def test_a_caches_own_trace_spans_restarts_and_has_no_tokens(start, run, tmp_path):
    path = tmp_path / "own.jsonl"
    ids = [number + 10**9 for number in tokens(1024)]
    for prompt, salt in [(ids[:512], None), (ids, None), (ids[:512], "another")]:
        with start(trace=path) as engine:
            engine.restore(prompt, salt=salt)
    start(trace=path, directory=tmp_path / "elsewhere").restore(ids[:512])
    report = run("replay", path, "--capacity-tokens", "1M")
    assert (report["requests"], report["block_tokens"], report["hit_rate"]) == (4, 256, 0.2)
    assert not any(str(token) in path.read_text() for token in ids[:3])


def test_a_trace_that_cannot_be_written_costs_one_line(start, tmp_path, caplog):
    engine = start(trace=tmp_path / "no folder" / "trace")
    assert engine.reach([1]) == 0
    assert engine.reach([2]) == 0
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"requests": [{"t": 2, "requests": [{"t": 9, "hash_ids": [1]}]}]}', "from its start or from the file's"),
        (LINES + b'{"timestamp": 9}', "line 5: a request needs hash_ids"),
        (b"a,b", "not JSON"),
        (b"", "no requests"),
        (b"\x1f\x8bjunk", "cannot be read"),
        (b'{"hash_ids": [1]}', "timestamp"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_trace_is_named(run, tmp_path, data, message):
    (tmp_path / "trace").write_bytes(data)
    assert message in run("replay", tmp_path / "trace", "--capacity-tokens", 512, code=1)["error"]


def conversations(first_return, later_returns, seed=0):
    """A trace in which each conversation comes back with one chance after its first turn, and another after that."""
    rng = random.Random(seed)
    requests = []
    for number in range(1200):
        at = float(number)
        length = 6
        chance = first_return
        while length < 60:
            requests.append(TraceRequest(at, [number * 100 + block for block in range(length)]))
            if rng.random() > chance:
                break
            at += rng.expovariate(1 / 40)
            length += 1
            chance = later_returns
    return sorted(requests)


def test_adaptive_learns_who_comes_back():
    requests = conversations(first_return=0.05, later_returns=0.9)
    assert 1.2 * hit_rate(requests, 150, Lru()) < hit_rate(requests, 150, Adaptive()) < optimal_hit_rate(requests, 150)


def test_adaptive_is_near_lru_when_there_is_nothing_to_learn():
    requests = conversations(first_return=0.5, later_returns=0.5)
    assert hit_rate(requests, 600, Adaptive()) > 0.95 * hit_rate(requests, 600, Lru())


def test_what_was_learnt_survives_a_restart(start):
    with start(eviction="adaptive", disk="64MiB") as engine:
        for length in (32, 48, 64):
            engine.park(tokens(64)[:length])
        learnt = engine.shared.tree.policy
    start(disk="auto").close()  # An LRU engine leaves it as it is.
    policy = start(eviction="adaptive", disk="auto").shared.tree.policy
    assert policy._ghosts == learnt._ghosts
    assert policy._returned.sum() == 2
