"""The states on the branches that a conversation has left are given up, and those that are of use stay."""

import os
import random
from dataclasses import dataclass, field

import pytest

from strata_tiers.blocks.entry import PARTIAL
from strata_tiers.blocks.keys import STATE
from strata_tiers.cache import Label
from strata_tiers.conversations import children, dead_branches, index
from strata_tiers.stress import synthetic

from ..support.engine import HYBRID, stepped, tokens

OPENING = tokens(200, 1000)
SEEDS = range(int(os.environ.get("STRATA_TEST_SEEDS", "3")))
MAIN = Label("Which file?", b"session")
NAMES = {"by its session": MAIN, "by its title": "Which file?", "by its tokens": None}
each_name = pytest.mark.parametrize("title", NAMES.values(), ids=NAMES)


@pytest.fixture
def engine(start):
    return start(HYBRID, disk="64MiB", machine=stepped())


def has_state(engine, ids):
    return engine.cache.match([*ids, 0]).tokens == len(ids)


def count_states(engine):
    """A state is a chain of entries, of which all but the last are marked as partial."""
    return sum(each.kind == STATE and not each.flags & PARTIAL for each in engine.shared.tree.entries.values())


def tool_loops(engine, title, turns, steps, result_tokens, history=OPENING, seed=0):
    """Each loop's thinking is dropped at the next question. Returns the prompts that end with a question."""
    questions = []
    for turn in range(seed, seed + turns):
        history = history + tokens(30, turn)
        questions.append(history)
        loop = history
        engine.park(loop, title=title)
        for step in range(steps):
            result = tokens(result_tokens, 10_000 + turn * 100 + step)
            thinking = tokens(20, 20_000 + turn * 100 + step)
            loop = loop + thinking + result
            history = history + result
            engine.park(loop, title=title)
    questions.append(history + tokens(30, seed + turns))
    engine.park(questions[-1], title=title)
    return questions


@each_name
@pytest.mark.parametrize(("result_tokens", "spared"), [(40, 0), (200, 2)], ids=["short loops", "long loops"])
def test_tool_loops_leave_the_states_before_them(engine, title, result_tokens, spared):
    engine.park(OPENING, keep=True, title=title)
    questions = tool_loops(engine, title, turns=8, steps=3, result_tokens=result_tokens)
    assert count_states(engine) == 10 + spared  # The opening and nine questions have one each.
    assert all(engine.reach(ids) == len(ids) for ids in (OPENING, *questions))


def test_the_state_before_a_loop_outlasts_the_loop_however_many_turns_came_before(engine):
    questions = tool_loops(engine, MAIN, turns=30, steps=2, result_tokens=150)
    assert [len(ids) for ids in questions if not has_state(engine, ids)] == []


def test_nothing_goes_while_a_conversation_is_within_its_checkpoints(start):
    engine = start(HYBRID, disk="64MiB", checkpoints=30)
    tool_loops(engine, MAIN, turns=7, steps=3, result_tokens=40)
    assert count_states(engine) == 29
    tool_loops(engine, MAIN, turns=8, steps=3, result_tokens=40)
    assert count_states(engine) == 30


def test_a_dead_branch_is_found_past_rows_that_were_read_again_into_other_bytes(start):
    engine = start(HYBRID, checkpoints=1)
    question = OPENING + tokens(50)
    engine.park(question + tokens(40, 1), title=MAIN)
    engine.park(question + tokens(40, 2), title=MAIN, variant=1)
    assert not has_state(engine, question + tokens(40, 1))
    assert has_state(engine, question + tokens(40, 2))


@pytest.mark.parametrize("title", [MAIN, "Which file?"], ids=["by its session", "by its title"])
def test_a_long_branch_can_be_gone_back_to_after_many_turns(engine, title):
    history = OPENING + tokens(2000)
    abandoned = [history + tokens(length, 1) for length in (400, 800, 1200, 1600)]
    for ids in (history, *abandoned):
        engine.park(ids, title=title)
    tool_loops(engine, title, turns=7, steps=3, result_tokens=200, history=history, seed=50)
    assert [has_state(engine, ids) for ids in (history, *abandoned)] == [True, False, False, True, True]


def test_parking_the_earlier_stops_of_a_turn_again_takes_nothing_from_its_end(start):
    engine = start(HYBRID, checkpoints=3)
    ids = OPENING + tokens(100)
    for end in (100, 200, 250, 300, 200, 250):
        engine.park(ids[:end], title=MAIN, keep=end <= 200)
    assert all(has_state(engine, ids[:end]) for end in (100, 200, 250, 300))


@pytest.mark.parametrize("shared", [200, 250], ids=["an opening in the same chunk", "a fork further on"])
def test_a_state_on_a_dead_branch_stays_for_another_session(start, shared):
    engine = start(HYBRID, checkpoints=2, machine=stepped())
    ids = OPENING + tokens(100)
    for end in (shared, 290):
        engine.park(ids[:end], title=MAIN)
        engine.come_to_rest()
    other = ids[:shared] + tokens(30, 1)
    engine.park(other, title=Label("Which file?", b"another session"))
    engine.park(ids[:290], title=MAIN)
    for length in (20, 40):  # Its system prompt has changed near the end.
        engine.park(OPENING[:195] + tokens(length, 2), title=MAIN)
    assert has_state(engine, ids[:shared])
    assert has_state(engine, other)
    assert not has_state(engine, ids[:290])


def test_one_document_under_two_system_prompts_is_two_conversations(start):
    engine = start(HYBRID, checkpoints=1)
    prompts = [[1, 2, 3, name, *tokens(300)] for name in (4, 5)]
    for ids in prompts:
        engine.park(ids)
    assert has_state(engine, prompts[0])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (MAIN, Label("Which file?", b"another session")),
        (MAIN, Label("Which file?", b"session", b"agent", "subagent")),
        (MAIN, "Which file?"),
        ("Which file?", "Which folder?"),
        (None, None),
    ],
    ids=["session", "subagent", "no session", "title", "untitled"],
)
def test_another_conversation_that_ends_with_the_same_words_is_no_dead_branch(start, ours, theirs):
    engine = start(HYBRID, checkpoints=1)
    instruction = tokens(40, 9)
    other = OPENING + tokens(60, 1) + instruction
    engine.park(other, title=theirs)
    engine.park(OPENING + tokens(60, 2) + instruction + tokens(20, 3), title=ours)
    assert has_state(engine, other)


def test_long_chats_with_one_title_and_no_session_keep_their_latest_states(start):
    engine = start(HYBRID, checkpoints=1, disk="64MiB")
    system = tokens(1000, 9)
    chats = [system + tokens(600, seed) for seed in range(4)]
    for ids in (system, *chats):
        engine.park(ids, title="Hello")
    assert all(has_state(engine, ids) for ids in chats)


def test_a_state_that_is_kept_or_being_read_stays(start):
    engine = start(HYBRID, checkpoints=1)
    kept = OPENING + tokens(30, 1)
    read = OPENING + tokens(30, 2)
    engine.park(kept, title=MAIN, keep=True)
    engine.park(read, title=MAIN)
    with engine.cache._reserving([*read, 0], None, None):
        engine.park(OPENING + tokens(30, 3), title=MAIN)
        assert has_state(engine, read)
    engine.park(OPENING + tokens(30, 4), title=MAIN)
    assert has_state(engine, kept)
    assert not has_state(engine, read)


def test_a_live_sequence_leaves_its_dead_branches_too(start):
    engine = start(HYBRID, checkpoints=1)
    tries = [OPENING + tokens(30, seed) for seed in (1, 2)]
    for ids in tries:
        with engine.cache.open(ids, synthetic.blank_state(HYBRID)) as sequence:
            sequence.append(engine.rows(ids))
            sequence.park(ids, synthetic.state(HYBRID, engine.hashes(ids)), title=MAIN)
    assert [has_state(engine, ids) for ids in tries] == [False, True]


@dataclass
class Chat:
    """One thread, as its client has it."""

    label: Label
    history: tuple
    questions: list = field(default_factory=list)  # Its history up to each question, on the living line.
    parked: list = field(default_factory=list)


def begins(ids, prefix):
    return ids[: len(prefix)] == prefix


def shared_length(one, other):
    return len(os.path.commonprefix([one, other]))


class Model:
    """Threads that ask, loop, retry, rewind and fork at random. Each park is checked against what has to survive it."""

    LONG = 60  # The tokens from which a branch counts as long.

    def __init__(self, engine, seed):
        self.engine = engine
        self.rng = random.Random(seed)
        self.chats = []
        self.stored = set()  # The conversations that have a state at their end.
        self.removals = 0

    def words(self, most):
        return tuple(self.rng.randrange(50_000) for _ in range(self.rng.randint(1, most)))

    def new_chat(self, history):
        number = len(self.chats)
        session = b"%d" % (number // 2)  # Each session has a main thread and a subagent.
        thread = b"%d" % number
        label = Label("One title", session, thread, "subagent" if number % 2 else "main")
        chat = Chat(label, history)
        self.chats.append(chat)
        self.ask(chat)

    def ask(self, chat):
        """Parks a question, and each step of a tool loop whose thinking is left out of the history."""
        chat.history += self.words(25)
        chat.questions.append(chat.history)
        loop = chat.history
        self.park(chat, loop)
        for _ in range(self.rng.randrange(4)):
            result = self.words(40)
            thinking = self.words(10)
            loop = loop + thinking + result
            chat.history = chat.history + result
            self.park(chat, loop)

    def step(self):
        chat = self.rng.choice(self.chats)
        action = self.rng.random()
        if action < 0.1 and len(self.chats) < 6:
            self.new_chat(self.rng.choice([tuple(OPENING), self.rng.choice(chat.parked)]))
            return
        if action < 0.35:  # The person edits a question.
            at = self.rng.randrange(len(chat.questions))
            chat.history = chat.questions[at][:-1]
            chat.questions = chat.questions[:at]
        self.ask(chat)

    def parked_by_others(self, chat):
        return [ids for other in self.chats if other is not chat for ids in other.parked]

    def park(self, chat, ids):
        previous = chat.parked[-1] if chat.parked else ()
        self.engine.park(ids, title=chat.label)
        chat.parked.append(ids)
        before = self.stored | {ids}
        self.stored = {state for state in before if has_state(self.engine, state)}
        for lost in before - self.stored:
            self.removals += 1
            assert not begins(ids, lost), "a state on the living line went"
            others = self.parked_by_others(chat)
            assert not any(begins(each, lost) for each in others), "a state on another thread's path went"
            if lost == previous:
                resumes_at = max(len(state) for state in self.stored if begins(lost, state))
                assert len(lost) - resumes_at < self.LONG, "the end of a long branch went as soon as it was left"

    def dead_states(self, chat):
        """Those on this thread's dead branches, but for branches from which another thread was forked."""
        others = self.parked_by_others(chat)
        dead = []
        for state in self.stored & set(chat.parked):
            living = chat.parked[-1]
            if begins(living, state):
                continue
            if all(shared_length(state, each) <= shared_length(state, living) for each in others):
                dead.append(state)
        return dead


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("few", [16, 1], ids=["scanned", "indexed"])
def test_random_sessions_lose_only_dead_states(start, monkeypatch, seed, few):
    monkeypatch.setattr(dead_branches, "_LONG_BRANCH_TOKENS", Model.LONG)
    # Thinning is turned off, because it removes states on the living line.
    monkeypatch.setattr("strata_tiers.conversations.checkpoints.thin", lambda *arguments: None)
    for module in (children, index):
        monkeypatch.setattr(module, "FEW", few)
    settings = {"disk": "64MiB", "checkpoints": 2, "machine": stepped()}
    model = Model(start(HYBRID, **settings), seed)
    model.engine.park(OPENING)
    model.stored.add(tuple(OPENING))
    model.new_chat(tuple(OPENING))
    for step in range(45):
        model.step()
        if step % 3 == 0:
            model.engine.come_to_rest()
        if step % 20 == 19:
            model.engine.close()
            model.engine = start(HYBRID, **settings)
    assert model.removals > 10
    if few > 1:  # The index of many siblings offers only the latest few at each fork, so an old one may be missed.
        assert all(len(model.dead_states(chat)) <= 4 for chat in model.chats)
    assert all(model.engine.reach(state) == len(state) for state in model.stored)
    model.engine.check()
