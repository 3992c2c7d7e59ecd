"""How a title and a session are packed into an entry's description."""

import hashlib

import pytest

from strata_tiers import UsageError
from strata_tiers.blocks.descriptions import KINDS, Label, pack_title, unpack_thread, unpack_title, without_text


def test_a_title_without_a_session_has_the_bytes_that_it_always_had():
    stored = hashlib.sha256("Größe  ÿ?".encode()).digest()[:8] + "Größe ÿ?".encode()
    assert pack_title("Größe  ÿ?") == pack_title(Label("Größe  ÿ?", thread=b"t", kind="side")) == stored
    assert unpack_title(stored) == "Größe ÿ?"
    assert unpack_thread(stored) is None
    assert without_text(stored) == b""


def test_the_byte_that_ends_a_title_may_occur_in_its_digest():
    stored = b"\xff" * 8 + b"a question that is longer than a session's fields"
    assert unpack_title(stored) == stored[8:].decode()
    assert unpack_thread(stored) is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("title", ["", "Which file?"])
def test_a_label_is_stored_as_the_format_says(title, kind):
    session = hashlib.sha256(b"session-1").digest()
    thread = hashlib.sha256(session + b"thread-1").digest()
    trailer = bytes([0xFF, ["main", "subagent", "side"].index(kind)]) + session[:8] + thread[:8]
    label = Label(title, b"session-1", b"thread-1", kind)
    stored = pack_title(label)
    assert stored == (pack_title(title) or bytes(8)) + trailer
    assert unpack_title(stored) == title
    assert vars(unpack_thread(stored)) == {"session": session[:8], "thread": thread[:8], "kind": kind}
    assert pack_title(label, with_text=False) == without_text(stored) == bytes(8) + trailer


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"title": None}, "title must be str"), ({"session": "a"}, "session must be bytes"), ({"kind": "x"}, "one of")],
)
def test_a_wrong_label_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        Label(**{"title": "", **fields})
