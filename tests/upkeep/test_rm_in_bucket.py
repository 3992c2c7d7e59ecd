"""`rm` leaves nothing of a chat in the bucket but what others share, says what that is, and takes no other chat."""

import random
from dataclasses import replace

import pytest

from strata_tiers import Config, Identity, Layout, Media
from strata_tiers.backend import Backend
from strata_tiers.cache import Label
from strata_tiers.cli import main
from strata_tiers.remote.index import pages
from strata_tiers.remote.objects import HEADER_BYTES

from ..support.engine import ATTENTION, BLOCK, EVERYTHING, HYBRID, WITH_DRAFT, tokens
from ..support.machines import share, short_pages  # noqa: F401 - a fixture.
from .folder_bucket import folder, machine  # noqa: F401 - fixtures.
from .test_shared_states import id_of

SYSTEM = tokens(70, 1000)  # It ends in the second page, within a chunk.


def chat(seed, length=200):
    return SYSTEM + tokens(length, seed)


@pytest.fixture
def crowded(monkeypatch):
    """A page keeps only its four newest branches."""
    monkeypatch.setattr(pages, "_MOST_BYTES", 0)


@pytest.fixture
def parked(machine):
    """Uploads these conversations from a new machine, and gives its directory."""

    def parked(*conversations, layout=ATTENTION, **more):
        with machine(layout) as engine:
            for ids in conversations:
                share(engine, ids, **more)
        return engine.config.directory

    return parked


def crowd(parked, **more):
    """Uploads five more chats, which push the earlier ones out of a `crowded` page."""
    parked(*(chat(seed, 30) for seed in range(50, 55)), **more)


def in_bucket(report):
    """The lengths of the shared prefixes that, by the report of `rm`, stay in the bucket."""
    return [each["tokens"] for each in report["shared"] if "remote" in each]


@pytest.mark.parametrize("variant", [0, 1], ids=["the same bytes", "other bytes"])
@pytest.mark.parametrize("length", [5, 30, 40, 300], ids=["behind", "level", "ahead", "far ahead"])
def test_a_chat_that_a_crowded_page_has_forgotten(folder, machine, parked, run, crowded, length, variant):
    directory = parked(chat(1, 30), title="Private")
    parked(chat(1, length), title="Private", variant=variant)
    crowd(parked)
    assert folder.has_any_of(chat(1)[70:80])
    assert in_bucket(run("rm", directory, id_of(run, directory, "Private"))) == [70]
    assert not folder.has_any_of(chat(1, 300)[70:])
    assert b"Private" not in folder.readable()
    assert machine().reach(chat(54, 30)) == 100


def test_a_page_stays_for_a_longer_chat_that_it_had_forgotten(folder, machine, parked, run, crowded):
    ids = tokens(200, 1)
    parked(ids)
    run("rm", parked(*(tokens(30, seed) for seed in range(50, 55))), "--all")
    assert machine().reach(ids) == 200
    assert not folder.has_any_of(tokens(30, 54))
    assert run("verify", folder.url)["damaged_rows"] == 0


def test_a_header_that_is_longer_than_a_first_read(folder, parked, run, crowded):
    layout = Layout({"k": ((4,), "uint8")})  # A chunk has a thousand tokens.
    directory = parked(chat(1, HEADER_BYTES // 2), layout=layout)
    parked(chat(1, 2000), layout=layout, variant=1)
    crowd(parked, layout=layout)
    run("rm", directory, "--all")
    assert not folder.has_any_of(chat(1, 2000)[70:])


def test_rm_on_the_url_takes_a_forgotten_dead_branch_and_no_other_forgotten_chat(folder, parked, run, crowded):
    parked(chat(1, 5) + tokens(20, 2), chat(3, 30))
    crowd(parked)
    parked(chat(1), title="Private")
    run("rm", folder.url, id_of(run, folder.url, "Private"))
    assert not folder.has_any_of(chat(1)[70:] + tokens(20, 2))
    assert folder.has_any_of(tokens(30, 3))


@pytest.mark.parametrize("titles", [("Private", "Private"), ("Private", "Another"), (None, None)], ids=str)
def test_where_several_go_on_from_it_those_with_its_title_go_and_the_rest_is_told(
    folder, machine, parked, run, capsys, titles
):
    first = chat(1, 30)
    directory = parked(first, title=titles[0])
    for seed, title in enumerate(titles):
        parked(first + tokens(150, seed + 10), title=title)
    staying = [seed for seed, title in enumerate(titles) if title != "Private"]
    assert main(["rm", str(directory), "--all", "--dry-run"]) == 0
    assert (f"stay in {folder.url}, shared with" in capsys.readouterr().out) == bool(staying)
    assert in_bucket(run("rm", directory, "--all")) == ([100] if staying else [])
    assert [seed for seed in (0, 1) if machine().reach(first + tokens(150, seed + 10)) == 250] == staying
    if not staying:
        assert folder.names() == []


@pytest.mark.parametrize("how", ["kept", "titled", "with a chat", "with a chat that stays"])
def test_a_system_prompt_does_not_take_the_only_chat_that_begins_with_it(machine, parked, run, how):
    with machine(HYBRID) as engine:
        title = {"titled": "System", "with a chat that stays": Label("", b"session")}.get(how)
        share(engine, SYSTEM, keep=how == "kept", title=title)
    if how.startswith("with a chat"):
        with machine(HYBRID, directory=engine.config.directory, remote=None) as offline:
            offline.park(chat(1), variant=1, title="Mine")
    parked(chat(2), layout=HYBRID, title="Theirs" if how == "titled" else None)
    directory = engine.config.directory
    run("rm", directory, id_of(run, directory, "") if how.endswith("stays") else "--all")
    assert machine(HYBRID).reach(chat(2)) == 270


def test_a_system_prompt_that_is_listed_with_another_chat_does_not_take_it(machine, parked, run):
    parked(SYSTEM, variant=1)
    parked(chat(2))
    run("rm", parked(chat(1), title="Private"), "--all")
    assert machine().reach(chat(2), variant=(0, 1)) == 270


@pytest.mark.parametrize("title", [None, "Private"])
@pytest.mark.parametrize("has_first_turn", ["the directory", "the bucket"])
def test_a_turn_that_the_client_sent_back_without_its_thinking(folder, machine, parked, run, title, has_first_turn):
    question = chat(1, 20)
    answer = tokens(100, 2)
    turns = [question + tokens(10, 3) + answer, question + answer + tokens(100, 4)]
    parked(chat(5))
    local_turn = 0 if has_first_turn == "the directory" else 1
    for turn, ids in enumerate(turns):
        if turn == local_turn:
            with machine(remote=None) as offline:
                offline.park(ids, title=title)
        else:
            parked(ids, title=title)
    run("rm", offline.config.directory, "--all", "--remote", folder.url)
    assert not folder.has_any_of(question[70:] + answer)
    assert machine().reach(chat(5)) == 270


def test_a_chat_that_stays_in_the_directory_stays_however_the_bucket_groups_it(machine, parked, run):
    directory = parked(chat(2, 100), chat(1, 20), title="Hello")
    parked(chat(2, 150), title="Hello")
    assert len(run("ls", directory)["conversations"]) == 2
    run("rm", directory, run("ls", directory)["conversations"][0]["id"])
    assert machine().reach(chat(1, 20)) == 70
    assert machine().reach(chat(2, 150)) == 220


def test_the_same_tokens_with_another_image_are_another_chat(machine, parked, run):
    mine = [Media(72, 10, b"mine")]
    theirs = [Media(72, 10, b"theirs")]
    parked(chat(1), media=theirs)
    parked(chat(1), media=mine, variant=1)
    run("rm", parked(chat(1, 100), media=mine), "--all")
    assert [machine().reach(chat(1), media=media, variant=(0, 1)) for media in (mine, theirs)] == [72, 270]


@pytest.mark.parametrize("pages_written", [0, 3])
@pytest.mark.parametrize("layout", [ATTENTION, EVERYTHING], ids=["attention", "everything"])
def test_a_session_whose_upload_was_cut_off(folder, parked, run, layout, pages_written):
    parked(chat(2), layout=layout)
    names = folder.names()
    pages_before = folder.pages()
    directory = parked(chat(1, 400), layout=layout, title=Label("Private", b"session"))
    for name, page in list(folder.pages().items()):
        page_tokens = page.end - page.start
        if page.start < pages_written * page_tokens:
            continue
        if name in pages_before:
            folder.put_page(name, pages_before[name])
        else:
            folder.delete([name])
    run("rm", directory, id_of(run, directory, "Private"))
    assert folder.names() == names
    assert not folder.has_any_of(chat(1, 400)[70:])


def test_a_page_that_is_rewritten_keeps_its_retired_ids(folder, parked, run):
    parked(chat(2))
    directory = parked(chat(1))
    name, page = list(folder.pages().items())[1]
    folder.put_page(name, replace(page, retired=(bytes(16),)))
    run("rm", directory, "--all")
    assert len(folder.pages()[name].branches) == 1
    assert folder.pages()[name].retired == (bytes(16),)


def test_a_thinned_state_goes_though_its_tail_is_long_gone(folder, machine, parked, run):
    writer = machine(HYBRID, checkpoints=2)
    for length in (10, 35, 100, 200):
        share(writer, chat(1, length), title="Private")
        if length == 100:
            writer.cache.drop([1])  # This sweeps.
    parked(tokens(50, 2), layout=HYBRID)
    run("rm", folder.url, id_of(run, folder.url, "Private"))
    assert run("stats", folder.url)["unnamed_bytes"] == 0


def put_files(folder, directory, files):
    """Stores each (title, content) as a blob that is one token longer than the one before."""
    config = Config(directory, remote=folder.url, block=BLOCK, ram=64 * BLOCK, disk="8MiB", vram=0)
    backend = Backend(config)
    blobs = backend.blobs(Identity("m"))
    for length, (title, content) in enumerate(files, 1):
        blobs.put(content, content * 2000, tokens=length, title=title)
    backend.close()


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_whole_files_go_with_their_later_turns_and_their_unlisted_pieces(folder, run, tmp_path, is_cut_off):
    put_files(folder, tmp_path / "here", [("Private", b"first turn")])
    if is_cut_off:
        folder.delete(folder.names("values"))
    put_files(folder, tmp_path / "there", [("Another", b"other chat"), ("Private", b"second turn")])
    run("rm", tmp_path / "here", "--all")
    assert b"first turn" not in folder.readable()
    assert b"second turn" not in folder.readable()
    assert b"other chat" in folder.readable()


def put_chunks(folder, directory, keys, tokens_each=16):
    """As vLLM does: a chain of values."""
    backend = Backend(Config(directory, remote=folder.url, block=BLOCK, ram=64 * BLOCK, disk="8MiB", vram=0))
    chain = {key: tokens_each * count for count, key in enumerate(keys, 1)}
    backend.chunks(Identity("m"), BLOCK).store({key: bytearray(key * (BLOCK // 8)) for key in keys}, [chain])
    backend.close()


@pytest.mark.parametrize("turns", [1, 2, 3], ids=["behind", "level", "ahead"])
def test_a_chain_of_keyed_chunks_goes_at_whatever_turn(folder, run, tmp_path, turns):
    private = [b"private1", b"private2", b"private3"]
    put_chunks(folder, tmp_path / "here", [b"system 0", *private[:2]])
    folder.delete(folder.names())
    put_chunks(folder, tmp_path / "there", [b"system 0", *private[:turns]])
    put_chunks(folder, tmp_path / "there", [b"system 0", b"another1"])
    (row,) = run("ls", tmp_path / "here")["conversations"]
    assert in_bucket(run("rm", tmp_path / "here", row["id"])) == [16]
    assert b"private" not in folder.readable()
    assert b"system" in folder.readable()
    assert b"another" in folder.readable()


def test_a_keyed_chunk_that_is_in_no_conversation_goes_with_its_model(folder, run, tmp_path):
    put_chunks(folder, tmp_path / "here", [b"private1"], tokens_each=0)
    put_chunks(folder, tmp_path / "there", [b"another1"], tokens_each=0)
    run("rm", tmp_path / "here", "--model", "m")
    assert b"private" not in folder.readable()
    assert b"another" in folder.readable()


class RandomChat:
    """Its client may send each answer back without the thinking, which leaves a dead branch."""

    def __init__(self, number, rng):
        self.rng = rng
        self.title = f"Chat {number}."
        self.label = rng.choice([self.title, Label(self.title, b"%d" % number)])
        self.history = list(rng.choice([SYSTEM, SYSTEM, SYSTEM[:64], []]))
        self.shared_tokens = len(self.history)
        self.thinks = rng.random() < 0.4
        self.unused = iter(range(100_000 * (number + 1), 100_000 * (number + 2)))
        self.parked = []

    def new_tokens(self, least, most):
        return [next(self.unused) for _ in range(self.rng.randint(least, most))]

    def take_turn(self, engine, variant):
        self.history += self.new_tokens(3, 40)
        thinking = self.new_tokens(1, 10) if self.thinks else []
        answer = self.new_tokens(12, 30)
        self.parked.append(self.history + thinking + answer)
        self.history += answer
        share(engine, self.parked[-1], title=self.label, variant=variant)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_chats_on_three_machines(folder, machine, run, monkeypatch, seed):
    rng = random.Random(seed)
    layout = [ATTENTION, HYBRID, WITH_DRAFT, EVERYTHING][seed % 4]
    if seed % 3:
        monkeypatch.setattr(pages, "_MOST_BYTES", 0)
    engines = [machine(layout, checkpoints=2) for _ in range(3)]
    chats = [RandomChat(number, rng) for number in range(9)]
    if rng.random() < 0.5:
        share(engines[0], SYSTEM, keep=True)
    for _ in range(24):
        number = rng.choice([0, 0, 1, 2])
        rng.choice(chats).take_turn(engines[number], variant=number // 2)
    for engine in engines[: rng.randint(1, 3)]:  # The others have not swept their tails yet.
        engine.close()

    def reaches(chats):
        with machine(layout) as reader:
            return [reader.reach(each.parked[-1], variant=(0, 1)) for each in chats]

    is_on_url = seed % 5 == 0
    place = folder.url if is_on_url else engines[0].config.directory
    titles = {row["title"] for row in run("ls", place)["conversations"]}
    here = [each for each in chats if each.title in titles]
    how = "ids" if is_on_url else rng.choice(["ids", "ids", "--all", "--model=model"])
    removed = rng.sample(here, 2) if how == "ids" else here
    others = [each for each in chats if each.parked and each not in removed]
    whole = [each for each, reach in zip(others, reaches(others), strict=True) if reach == len(each.parked[-1])]
    removed_titles = [each.title for each in removed]
    ids = [row["id"] for row in run("ls", place)["conversations"] if row["title"] in removed_titles]
    selection = ids if how == "ids" else [how]
    report = run("rm", place, *selection)

    assert max(in_bucket(report), default=0) <= len(SYSTEM)
    for each in removed:
        assert not any(folder.has_any_of(ids[each.shared_tokens :]) for ids in each.parked), each.title
        assert each.title.encode() not in folder.readable()
    assert reaches(whole) == [len(each.parked[-1]) for each in whole]
    run("verify", folder.url)
