"""Strata's session file as rows, a state and a frame. The files are the stand-in's, and `serve` is not running."""

import random

import numpy as np
import pytest

from strata_tiers import Config, Identity
from strata_tiers.backend import Backend
from strata_tiers.cache import Label
from strata_tiers.engines.servers import mapping
from strata_tiers.engines.servers.file_bytes import UnknownLayout
from strata_tiers.engines.servers.scratch import Scratch
from strata_tiers.engines.strata import session_file
from strata_tiers.engines.strata.session_file import outline_of
from strata_tiers.serve.clients.conversation import Conversation
from strata_tiers.serve.stores.sessions import SessionStore
from strata_tiers.serve.stores.turn_index import requests_after

from ..support.servers import text
from ..support.strata_standin.engine import Engine, Settings
from .chats import TOOLS, tool_step, user

SALT = b"salt"


@pytest.fixture
def backend(directory):
    backend = Backend(config_of(directory))
    yield backend
    backend.close()


def config_of(directory):
    return Config(directory=directory, block="64KiB", ram="32MiB", disk="256MiB", vram=0, warm=False)


@pytest.fixture
def store(backend, directory, tmp_path):
    (folder := tmp_path / "slots").mkdir()
    scratch = Scratch(folder, tmp_path, lambda: 0)
    yield SessionStore(backend, config_of(directory), Identity("Strata", name="m"), scratch)
    scratch.close()


def saved_after(engine, prompt, path):
    engine.answer(prompt.encode())
    engine.save(path)
    return path


def chat(*messages, **fields):
    return Conversation.of_chat({"messages": list(messages), **fields})


def latest(store, conversation):
    return store.find(conversation, SALT, requests_after(conversation, 0), 0)


@pytest.mark.parametrize("page_tokens", [1, 4, 6, 64])
def test_a_file_of_any_length_comes_back_byte_for_byte(store, tmp_path, page_tokens):
    rng = random.Random(page_tokens)
    for number in range(24):
        engine = Engine(Settings(page_tokens=page_tokens), 0)
        # With no assistant's turn in its prompt, a file has no checkpoint.
        prompt = text(rng.choice([1 + number, rng.randrange(1, 4000)]), number) + rng.choice(["<assistant>", ""])
        path, conversation = saved_after(engine, prompt, tmp_path / f"saved{number}"), chat(user(10, number))
        assert store.store(conversation, SALT, path, Label(""), keep=False)
        assert latest(store, conversation).write_to(rebuilt := tmp_path / f"rebuilt{number}")
        assert rebuilt.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("page_tokens", [1, 4, 6, 64])
def test_a_later_file_begins_with_the_rows_of_an_earlier_one(tmp_path, page_tokens):
    engine, earlier = Engine(Settings(page_tokens=page_tokens), 0), None
    for number in range(70):
        engine.read(text(2 if number == 0 else 1, number).encode())
        engine.save(path := tmp_path / f"saved{number}")
        data = np.fromfile(path, np.uint8)
        rows = outline_of(data).rows_of(data)
        assert earlier is None or all(np.array_equal(rows[name][: len(old)], old) for name, old in earlier.items())
        earlier = rows


def test_the_reference_sizes_have_the_reference_layout(tmp_path):
    path = saved_after(Engine(Settings.reference(), 0), "a question<assistant>", tmp_path / "saved")
    layout = outline_of(mapping.mapped(path)).layout
    assert sum(part.row_bytes // part.every for part in layout.per_token.values()) == 15_264
    assert round(sum(part.row_bytes for part in layout.per_state.values()) / 1e6) == 2 * 118


def test_a_cut_or_garbled_file_is_rebuilt_as_it_is_or_called_unknown(tmp_path):
    data = np.fromfile(saved_after(Engine(Settings(), 0), "why<assistant>", tmp_path / "saved"), np.uint8)
    rng, unknown = random.Random(0), 0
    for trial in range(900):
        garbled = data[: rng.randrange(len(data))] if trial % 3 == 0 else data.copy()
        if trial % 3:
            garbled[rng.randrange(len(data))] = rng.choice([0, 1, 2, 128, 255])
        try:
            outline = outline_of(garbled)
        except UnknownLayout:
            unknown += 1
        else:
            session_file.check_rebuilding(outline, garbled, tmp_path / f"rebuilt{trial}")
    assert 300 < unknown < 600


def test_a_layout_is_not_trusted_if_its_first_file_is_rebuilt_otherwise(store, tmp_path, monkeypatch):
    path = saved_after(Engine(Settings(), 0), "why<assistant>", tmp_path / "saved")
    monkeypatch.setattr(
        session_file,
        "_bytes_around",
        lambda spans, data, true=session_file._bytes_around: true(spans, data)[:-1] + b"x",
    )
    with pytest.raises(UnknownLayout, match="byte for byte"):
        store.store(chat(user(10)), SALT, path, Label(""), keep=False)
    assert latest(store, chat(user(10))) is None


def test_a_state_of_the_same_tokens_from_another_file_is_not_offered(store, tmp_path):
    """Two requests can differ in their messages and not in their tokens. Each file has a hash of its own."""
    for number in range(2):
        path = saved_after(Engine(Settings(), 0), "why<assistant>", tmp_path / f"saved{number}")
        store.store(chat(user(10, number)), SALT, path, Label(""), keep=False)
    assert latest(store, chat(user(10, 0))).write_to(tmp_path / "first") is None
    assert latest(store, chat(user(10, 1))).write_to(tmp_path / "second")


def test_an_outline_cannot_be_read_without_its_conversation(store, backend, directory, tmp_path):
    path = saved_after(Engine(Settings(), 0), text(300) + "<assistant>", tmp_path / "saved")
    store.store(chat(user(10)), SALT, path, Label(""), keep=False)
    backend.close()
    stored = b"".join(file.read_bytes() for file in directory.rglob("*") if file.is_file())
    assert outline_of(mapping.mapped(path)).packed()[:64] not in stored
    assert chat(user(10)).digests[-1] not in stored


@pytest.mark.parametrize("steps", [0, 3], ids=["a chat", "an agent"])
def test_a_long_conversation_keeps_few_states_and_only_their_outlines(store, backend, directory, tmp_path, run, steps):
    # At these sizes a chunk has about as many tokens as the reference model's has.
    engine, messages, prompt = Engine(Settings(cell_bytes=(80, 80, 2, 2)), 0), [], text(2000)

    def park(rendered, keep):
        path = saved_after(engine, rendered + "<assistant><think>", tmp_path / f"saved{len(messages)}")
        store.store(chat(*messages, tools=TOOLS), SALT, path, Label("", b"session", b"main", "main"), keep=keep)

    for turn in range(20):
        messages.append(user(10, turn))
        park(prompt := prompt + text(100, turn), keep=bool(steps))
        in_loop = prompt
        for step in range(steps):
            messages += tool_step(step)
            park(in_loop := in_loop + "<assistant>" + text(100, step), keep=False)
        messages.append({"role": "assistant", "content": "so"})
    conversation = chat(*messages, tools=TOOLS)
    outlines = store._index.stored_here(conversation, SALT, requests_after(conversation, 0))
    questions = [each for each in outlines if not conversation.was_in_tool_loop(each)]
    assert len(outlines) <= 10 and questions[-2:] == [
        len(messages) - 1 - 2 * steps - back for back in (2 + 2 * steps, 0)
    ]
    backend.close()
    (listed,) = run("ls", directory)["conversations"]
    assert listed["states"] <= 10
