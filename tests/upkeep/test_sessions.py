"""A client's session is one row, with its subagents and side requests under it, and `rm` takes it and no other."""

import pytest

from strata_tiers import Config, Identity
from strata_tiers.backend import Backend
from strata_tiers.cache import Label
from strata_tiers.cli import main

from ..support.engine import ATTENTION, BLOCK, CHUNK, HYBRID, tokens

OPENING = tokens(200, 1000)
each_layout = pytest.mark.parametrize("layout", [ATTENTION, HYBRID], ids=["attention", "hybrid"])


def parks_of(seed, title="Which file?"):
    """A main thread with one dead branch, a subagent under the same opening, and a side request that shares nothing."""
    session = b"session-%d" % seed
    question = OPENING + tokens(30, seed)
    return [
        (tokens(40, seed + 100), Label("Write a title", session, b"title", "side")),
        (question + tokens(25, seed + 200), Label(title, session)),
        (question + tokens(60, seed + 300), Label(title, session)),
        (OPENING + tokens(50, seed + 400), Label("Search the tree", session, b"agent-1", "subagent")),
    ]


def park_all(engine, parks):
    for ids, label in parks:
        engine.park(ids, title=label).wait()


def is_readable(directory, secret):
    """Whether these bytes or tokens are in any file of the directory."""
    if not isinstance(secret, bytes):
        secret = b"".join(each.to_bytes(4, "little") for each in secret)
    return any(secret in path.read_bytes() for path in directory.iterdir())


@each_layout
def test_a_session_is_one_row_with_its_threads_under_it(start, run, directory, capsys, layout):
    with start(layout) as engine:
        park_all(engine, parks_of(1))
    (row,) = run("ls", directory)["conversations"]
    stats = run("stats", directory)
    assert (row["title"], row["tokens"], row["branches"]) == ("Which file?", 290, 1)
    assert stats["conversations"] == 1
    assert row["bytes"] == stats["payload_bytes"]
    threads = [(each["kind"], each["title"], each["tokens"]) for each in row["threads"]]
    assert threads == [("subagent", "Search the tree", 250), ("side", "Write a title", 40)]
    assert run("show", directory, row["id"])["threads"] == row["threads"]
    for command in (["ls", directory], ["show", directory, row["id"]]):
        main([*map(str, command)])
        subagent, side = capsys.readouterr().out.splitlines()[-2:]
        assert subagent.startswith("- subagent")
        assert subagent.endswith("Search the tree")
        assert side.startswith("- side")
        assert side.endswith("Write a title")
    assert not is_readable(directory, b"session-1")
    assert not is_readable(directory, b"agent-1")


@each_layout
@pytest.mark.parametrize("titles", [True, False], ids=["one title", "titles off"])
@pytest.mark.parametrize("removed", [0, 1])
def test_rm_takes_all_of_one_session_and_nothing_of_another(start, run, directory, layout, titles, removed):
    both = [parks_of(1), parks_of(2)]
    with start(layout, titles=titles) as engine:
        for turn in zip(*both, strict=True):
            park_all(engine, turn)
    rows = run("ls", directory)["conversations"][::-1]  # The oldest first, as in `both`.
    assert [row["title"] for row in rows] == ["Which file?" if titles else ""] * 2
    assert all(is_readable(directory, ids[-2:]) for ids, _ in both[removed])
    run("rm", directory, rows[removed]["id"])
    assert run("ls", directory)["conversations"] == [rows[1 - removed]]
    assert not any(is_readable(directory, ids[-2:]) for ids, _ in both[removed])
    engine = start(layout)
    assert all(engine.reach(ids) == len(ids) for ids, _ in both[1 - removed])


@each_layout
@pytest.mark.parametrize("length", [14 * CHUNK, 14 * CHUNK + 5], ids=["at a chunk's end", "within a chunk"])
@pytest.mark.parametrize("order", [1, -1], ids=["shorter first", "longer first"])
@pytest.mark.parametrize("removed", [0, 1], ids=["rm shorter", "rm longer"])
def test_a_session_that_another_begins_with_is_still_its_own(start, run, directory, layout, length, order, removed):
    prompts = [tokens(length), tokens(length) + tokens(40, 1)]
    with start(layout) as engine:
        park_all(engine, [(ids, Label("Same question", b"%d" % len(ids))) for ids in prompts[::order]])
    rows = sorted(run("ls", directory)["conversations"], key=lambda row: row["tokens"])
    assert [row["tokens"] for row in rows] == [length, length + 40]
    run("rm", directory, rows[removed]["id"])
    (left,) = run("ls", directory)["conversations"]
    assert (left["session"], left["title"]) == (rows[1 - removed]["session"], "Same question")
    assert start(layout).reach(prompts[1 - removed]) == left["tokens"] == len(prompts[1 - removed])
    assert is_readable(directory, prompts[1][length : length + 3]) == (removed == 0)


@pytest.mark.parametrize("length", [14 * CHUNK, 14 * CHUNK + 5])
def test_the_title_is_the_first_question_after_a_summary_and_a_compaction(start, run, directory, length):
    history = OPENING + tokens(length - len(OPENING), 1)
    compacted = OPENING + tokens(20, 3)
    with start() as engine:
        engine.park(history, title=Label("The first question", b"s"))
        engine.park(history + tokens(30, 2), title=Label("Sum it up", b"s", b"summary", "side"))
        engine.park(compacted, title=Label("This session goes on from a summary", b"s"))
    (row,) = run("ls", directory)["conversations"]
    assert (row["title"], row["tokens"]) == ("The first question", len(compacted))
    assert [each["title"] for each in row["threads"]] == ["Sum it up"]


def test_a_session_spans_models_and_needs_no_main_thread(start, run, directory):
    side, *rest = parks_of(1)
    park_all(start(model="small"), [side])
    assert [row["title"] for row in run("ls", directory)["conversations"]] == ["Write a title"]
    park_all(start(model="large"), rest)
    (row,) = run("ls", directory)["conversations"]
    assert [each["model"] for each in (row, *row["threads"])] == ["large", "large", "small"]
    assert {each["model"] for each in run("stats", directory)["identities"]} == {"large", "small"}
    run("rm", directory, "--model", "large")
    assert [row["title"] for row in run("ls", directory)["conversations"]] == ["Write a title"]
    park_all(start(model="large"), rest)
    run("rm", directory, row["id"])
    assert run("stats", directory)["payload_bytes"] == 0


def test_whole_files_are_grouped_by_session_too(run, directory):
    backend = Backend(Config(directory, block=BLOCK, ram=64 * BLOCK, disk="8MiB", vram=0))
    files = backend.blobs(Identity("m"))
    for number, (ids, label) in enumerate([*parks_of(1), *parks_of(2, "Another")]):
        files.put(b"%d" % number, str(ids).encode(), tokens=len(ids), title=label)
    backend.close()
    newer, older = run("ls", directory)["conversations"]
    assert [(row["title"], len(row["threads"])) for row in (newer, older)] == [("Another", 2), ("Which file?", 2)]
    run("rm", directory, newer["id"])
    assert run("ls", directory)["conversations"] == [older]
    assert run("stats", directory)["payload_bytes"] == older["bytes"]
