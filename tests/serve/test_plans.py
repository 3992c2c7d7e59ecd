"""The decisions about requests and slots, with no engine."""

import asyncio
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from strata_tiers.engines.servers.engine import Api, Memory
from strata_tiers.engines.servers.tokens import Tokens
from strata_tiers.serve.clients.reply import Reply
from strata_tiers.serve.clients.request import read_request
from strata_tiers.serve.http.routes import Effect, route_of
from strata_tiers.serve.slots import plans
from strata_tiers.serve.slots.scheduler import Scheduler
from strata_tiers.serve.slots.slot import Content, Empty, Foreign, Saved, Slot, Unknown, Unsaved
from strata_tiers.serve.slots.timing import Timing
from strata_tiers.serve.slots.turn import Placement, Turn
from strata_tiers.serve.stores.rows import Stop

from .chats import TOOLS, opening, tool_step, user

REPLY = {"role": "assistant", "content": "yes"}


def turn(messages, owner=b"one", placement=Placement.PINNED, api=Api.CHAT, **fields):
    request = read_request(api, json.dumps({"messages": messages, **fields}).encode())
    client = SimpleNamespace(reply=Reply(), gone=asyncio.Event())
    return Turn(request, "/", owner, None, client, placement=placement, salt=owner)


def holding(number, messages, **more):
    return Slot(number, Saved(Content(turn(messages, **more), 800, is_answered=True)))


@pytest.mark.parametrize(
    ("method", "target", "effect"),
    [
        ("POST", b"/completion#/control", Effect.USES_SLOT),
        ("POST", b"/%u0063omplet%69on", Effect.USES_SLOT),
        ("POST", b"/comp%ud800letion", Effect.USES_SLOT),
        ("POST", b"/%u0073lots/0", Effect.SLOT_ACTION),
        ("POST", b"/v1/infill", Effect.UNKNOWN),
        ("POST", b"/anything/control", Effect.UNKNOWN),
        ("POST", b"/v1/messages/count_tokens", Effect.COUNTS_TOKENS),
        ("DELETE", b"/models", Effect.UNLOADS),
        ("GET", b"/%73lots", Effect.LISTS_SLOTS),
        ("GET", b"/strata/metrics", Effect.OURS),
    ],
)
def test_routes(method, target, effect):
    assert route_of(method, target).effect is effect


@pytest.mark.parametrize(
    ("content", "is_invalid"),
    [
        (b"{", True),
        (b"[]", True),
        (b"{}", True),
        (b'{"prompt":"a"}\0{', False),
        (b'{"prompt":' + b"1" * 5000 + b"}", False),
    ],
    ids=["cut", "a list", "no prompt", "what follows a zero byte", "a number that Python refuses"],
)
def test_only_what_the_engine_is_sure_to_refuse_goes_past_the_slots(content, is_invalid):
    assert read_request(Api.COMPLETION, content).is_invalid == is_invalid


def test_a_conversation_gets_its_own_slot_else_an_empty_one_else_the_oldest():
    oldest, own, empty = holding(0, opening(0)), holding(1, opening(1)), Slot(2, Empty())
    later = turn([*opening(1), REPLY, user(9)])
    assert plans.choose_slot(later, [oldest, own, empty], (), ()) is own
    assert plans.choose_slot(turn(opening(1), owner=b"two"), [oldest, own, empty], (), ()) is empty
    assert plans.choose_slot(turn(opening(2)), [oldest, own], (), ()) is oldest
    assert plans.choose_slot(turn(opening(1), id_slot=5), [oldest, own, empty], (), ()) is empty
    assert plans.choose_slot(later, [own, empty], [own], []) is None, "it is only being saved"
    assert plans.choose_slot(later, [own, empty], [own], [own]) is empty


def agents_turn(messages, session, *, parent=None, tools=TOOLS):
    headers = {"x-opencode-session-id": session} | ({"x-parent-session-id": parent} if parent else {})
    request = read_request(Api.CHAT, json.dumps({"messages": messages, "tools": tools}).encode(), headers)
    return replace(turn([]), request=request)


def slot_after(number, earlier, *, calls_tool=True):
    earlier.client.reply.calls_tool = calls_tool
    return Slot(number, Saved(Content(earlier, 800, is_answered=True)))


def test_an_id_decides_whose_slot_it_is():
    history = [*opening(), REPLY, user(9)]
    first, second = slot_after(0, agents_turn(opening(), "a")), slot_after(1, agents_turn(opening(), "b"))
    assert plans.choose_slot(agents_turn(history, "b"), [first, second], (), ()) is second
    assert plans.choose_slot(agents_turn([user(9)], "b"), [first, second], (), ()) is second, "it was compacted"
    slots = [Slot(2, Empty()), slot_after(3, agents_turn(history, "a"))]
    assert plans.choose_slot(agents_turn([*history, REPLY, user(9)], "forked"), slots, (), ()).number == 3


def test_a_side_request_takes_the_slot_that_is_least_needed():
    own, other = slot_after(0, agents_turn(opening(), "a")), slot_after(1, agents_turn(opening(1), "b"))
    working = slot_after(2, agents_turn(opening(2), "c", parent="a"))
    finished = slot_after(3, agents_turn(opening(3), "d", parent="a"), calls_tool=False)
    title = agents_turn([user(9)], "a", tools=None)
    assert plans.choose_slot(title, [own, other, working, finished], (), ()) is finished
    assert plans.choose_slot(title, [own, other, working], (), ()) is other
    assert plans.choose_slot(title, [own], (), ()) is own


@pytest.mark.parametrize("seed", range(5))
def test_saves_are_few_and_a_quarter_at_most_is_unsaved(seed):
    rng, timing, tokens, stored, written = random.Random(seed), Timing(), 0, 0, 0
    while tokens < 260_000:
        tokens += rng.choice([50, 300, 2000, 9000])
        if timing.is_overdue(tokens, stored):
            stored, written = tokens, written + tokens
        assert tokens <= 2000 or stored >= 0.75 * tokens
    assert written < 4.2 * tokens


@pytest.mark.parametrize(
    ("timing", "calls_tool", "stored_tokens", "wait_s"),
    [
        (Timing(), False, 90_000, 2),
        (Timing(), False, 99_900, 20),
        (Timing(), True, 90_000, 20),
        (Timing(sleep_after_s=10), True, 90_000, 5),
        (Timing(given_idle_s=7), False, 90_000, 7),
        (Timing(given_idle_s=7), True, 0, 7),
    ],
)
def test_how_long_a_slot_waits_for_its_save(timing, calls_tool, stored_tokens, wait_s):
    content = Content(slot_after(0, turn(opening()), calls_tool=calls_tool).content.turn, 100_000)
    assert timing.wait_s(replace(content, stored_tokens=stored_tokens)) == wait_s
    assert not timing.is_overdue(100_000, stored_tokens)


def test_an_infill_goes_back_to_its_own_slot():
    slots = [holding(0, opening()), Slot(1, Foreign(b"two", Api.INFILL)), Slot(2, Foreign(b"one", Api.INFILL))]
    assert plans.choose_slot(turn([], api=Api.INFILL), slots, (), ()).number == 2


def test_a_stray_runs_beside_its_own_keys_chats_only_and_holds_back_later_ones():
    scheduler = Scheduler([Slot(number, Empty()) for number in range(3)])
    chat, stray, later = turn(opening()), turn([], placement=Placement.STRAY), turn(opening(1))
    stranger = turn([], owner=b"two", placement=Placement.STRAY)
    with scheduler.queued(chat), scheduler.queued(stray):
        assert scheduler.is_waiting(stray), "the engine still sees the chat's slot as free"
        next(iter(scheduler.taken)).begin(chat)
        chat.client.reply.note_sent()
        scheduler.dispatch()
        with scheduler.queued(later), scheduler.queued(stranger):
            assert [scheduler.is_waiting(each) for each in (stray, later, stranger)] == [False, True, True]


def test_after_an_error_a_slot_is_in_doubt_between_turns_of_one_salt_only():
    old, new = turn(opening()), turn(opening(1))
    for before, after in [
        (Unsaved(Content(old, 9)), Unknown([old, new])),
        (Empty(), Unknown([new])),
        (Saved(Content(turn(opening(), owner=b"two"), 9)), Unknown()),
        (Foreign(b"one", Api.INFILL), Unknown()),
    ]:
        (slot := Slot(0, before)).begin(new)
        slot.end_in_doubt()
        assert slot.state == after and slot.needs_saving == bool(after.suspects)


def test_a_slot_that_a_stray_took_meanwhile_stays_foreign():
    (slot := Slot(0, Empty())).begin(chat := turn(opening()))
    slot.mark_foreign(b"one", Api.OTHER)
    slot.end_with(Content(chat, 9))
    assert not slot.needs_saving


@pytest.mark.parametrize(
    ("new", "has_state", "is_small"),
    [
        ([REPLY, user(40)], True, True),
        ([REPLY, user(5000)], False, False),
        ([REPLY, user(9), REPLY, user(9)], False, False),
        ([], False, True),
        ([], True, False),
        (tool_step(0), True, True),
    ],
)
def test_only_a_short_next_turn_goes_untokenized(new, has_state, is_small):
    content = holding(0, opening()).content
    assert (plans.small_step_bytes(content, turn(opening() + new), has_state=has_state) is not None) == is_small


def test_a_model_with_a_state_goes_back_only_to_a_checkpoint():
    held, edited = Tokens.of(range(100)), Tokens.of([*range(70), 0, 0])
    content = Content(turn(opening()), 100, held, checkpoints=[30, 60, 96])
    assert plans.overlap(content, held, edited, Memory.ROWS) == plans.Overlap(70)
    assert plans.overlap(content, held, edited, Memory.STATE) == plans.Overlap(60)
    assert plans.overlap(content, held, edited, Memory.WINDOW) == plans.Overlap(70)
    assert plans.overlap(replace(content, restored_at=80), held, edited, Memory.WINDOW) == plans.Overlap(60)
    assert plans.overlap(content, held, held.cut(0, 96), Memory.STATE) == plans.Overlap(96, may_have_all=True)
    assert plans.overlap(content, held, Tokens.of(range(101)), Memory.STATE) == plans.Overlap(100)


@pytest.mark.parametrize(
    ("held", "is_answered", "trusted"),
    [
        ([1, 2, 3, 8, 9], True, 5),
        ([1, 2, 3, 8, 9], False, 3),
        ([1, 2], False, 2),
        ([1, 7, 8], False, 0),
        ([1, 7], True, 1),
    ],
)
def test_rows_that_may_have_been_shifted_are_not_trusted(held, is_answered, trusted):
    assert (
        plans.trusted_tokens(Tokens.of(held), Tokens.of([1, 2, 3]), is_whole=True, is_answered=is_answered) == trusted
    )


def test_a_rewind_goes_to_the_earliest_stop_near_the_end():
    stops = [Stop(300, keep=True), Stop(990), Stop(998)]
    assert plans.stop_to_rewind_to(stops, 1000, 1010) == Stop(990)
    assert plans.stop_to_rewind_to([Stop(1000, keep=True)], 1000, 1010) == Stop(999, keep=True)
    assert plans.stop_to_rewind_to(stops, 1000, 500) is None
