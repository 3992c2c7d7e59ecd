"""Three machines park, restore, remove, sweep and die, over a store that fails at random.

Whatever happens, a new machine can restore every park that `wait(remote=True)` has acknowledged, and no removed one.
The steps follow from the seed. How they interleave with the machines' uploaders does not.
"""

import itertools
import os
import random
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import pytest

from strata_tiers import StorageError
from strata_tiers.remote import health, sweeping

from ..support.engine import BLOCK, HYBRID, WITH_DRAFT, tokens
from ..support.network import CUT, DROP, GARBLE, LOSE_REPLY, Network

SYSTEM = tokens(40)
STEPS = 60
TURN_ENDS = [50, 64, 70, 100, 128, 131, 170, 200, 230]  # Within chunks, and at the ends of chunks and pages.
VARIANTS = (0, 1)  # Two machines can compute other bytes for the same tokens.


@dataclass(eq=False)
class Chat:
    title: str
    ids: list
    turns: int = 0
    acknowledged: set = field(default_factory=set)  # The lengths that must be restorable.
    unacknowledged: int = 0  # The longest park that may still be uploaded at any time.


class Fleet:
    """The three machines and their chats. Each public method but `check` is a step that one machine takes."""

    def __init__(self, seed, layout, bucket, s3_port, machine, run, monkeypatch, stack):
        self.rng = random.Random(seed)
        self.layout = layout
        self.chats = []
        self.removed = []
        self._bucket = bucket
        self._port = s3_port
        self._machine = machine
        self._run = run
        self._monkeypatch = monkeypatch
        self._stack = stack
        self._numbers = itertools.count(1)
        self._networks = {}
        self.checked_parks = 0
        self.engines = [self._start() for _ in range(3)]

    def _start(self, **settings):
        """Each life of a machine has a network of its own, which stays cut after its death."""
        network = self._stack.enter_context(Network(self._port))
        luck = random.Random(self.rng.random())
        network.fault = lambda request: luck.choice([None] * 100 + [DROP, CUT, GARBLE, LOSE_REPLY, 503, 403])
        with self._monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", network.url)
            engine = self._machine(self.layout, ram=24 * BLOCK, disk=60 * BLOCK, checkpoints=2, **settings)
        self._networks[engine] = network
        return engine

    def _chat(self):
        """A chat at random, after a new one is begun if there are fewer than two."""
        if len(self.chats) < 2:
            number = next(self._numbers)
            self.chats.append(Chat(f"Chat {number}", [*SYSTEM, 60_000 + number, *tokens(200, number)]))
        return self.rng.choice(self.chats)

    def _park(self, engine):
        chat = self._chat()
        if chat.turns and (chat.turns == len(TURN_ENDS) or self.rng.random() < 0.4):
            length = self.rng.choice(TURN_ENDS[: chat.turns])  # An earlier turn again, which may have been retired.
        else:
            length = TURN_ENDS[chat.turns]
            chat.turns += 1
        if self.layout.per_state:  # A later turn may thin an earlier turn's state, as it does in a directory.
            at_risk = {each for each in chat.acknowledged if each < length}
            self._check_lengths(chat, at_risk)
            chat.acknowledged -= at_risk
        parked = engine.park(chat.ids[:length], variant=int(self.rng.random() < 0.1), title=chat.title)
        assert parked.tokens == length
        return chat, parked

    def _wait(self, chat, parked):
        """Waits for the upload up to three times, and notes in the chat whether it was acknowledged."""
        for _ in range(3):
            with suppress(StorageError):
                parked.wait(remote=True)
                if not self.layout.per_state or parked.tokens >= chat.unacknowledged:
                    chat.acknowledged.add(parked.tokens)
                return
        chat.unacknowledged = max(chat.unacknowledged, parked.tokens)

    def park_and_wait(self, engine):
        self._wait(*self._park(engine))

    def park_in_an_outage(self, engine):
        """Before the store is back, another conversation evicts all of the park, some of it, or none."""
        network = self._networks[engine]
        usual = network.fault
        network.fault = lambda request: 403
        chat, parked = self._park(engine)
        engine.park(tokens(self.rng.randrange(300, 560), next(self._numbers)), salt="another").wait()
        network.fault = usual
        self._wait(chat, parked)

    def park_and_go_on(self, engine):
        chat, parked = self._park(engine)
        chat.unacknowledged = max(chat.unacknowledged, parked.tokens)

    def restore(self, engine):
        engine.restore(self._chat().ids, variant=VARIANTS)

    def sweep(self, engine):
        """The sweep runs in the background, beside the next steps."""
        engine.remote.uploader.add_chore(engine.remote.garbage.sweep_all)

    def remove(self, engine):
        chat = self._chat()
        self.chats.remove(chat)
        if not chat.unacknowledged and self.rng.random() < 0.5:
            self._rm(chat)
        else:  # A machine that keeps its copy could upload it again.
            for each in self.engines:
                persist(lambda each=each: each.cache.drop(chat.ids[: len(SYSTEM) + 1]))
        self.removed.append(chat)

    def _rm(self, chat):
        for each in self.engines:
            persist(each.come_to_rest)
        rows = self._run("ls", self._bucket.url)["conversations"]
        ids = [row["id"] for row in rows if row["title"] == chat.title]
        if ids:
            self._run("rm", self._bucket.url, *ids)

    def die(self, engine):
        """In the middle of an upload and a sweep. It comes back with its directory, or with a new one."""
        requests = itertools.count()
        requests_before_death = self.rng.randrange(8)
        self._networks[engine].fault = lambda request: DROP if next(requests) >= requests_before_death else None
        self.sweep(engine)
        self.park_and_go_on(engine)
        with suppress(StorageError):
            engine.come_to_rest()
        self._networks[engine].fault = lambda request: DROP
        engine.backend.close(0)
        settings = {"directory": engine.config.directory} if self.rng.random() < 0.7 else {}
        self.engines[self.engines.index(engine)] = self._start(**settings)

    def check(self):
        for chat in self.chats:
            self._check_lengths(chat, chat.acknowledged)
        for chat in self.removed[-3:]:
            assert self._elsewhere(chat.ids) <= len(SYSTEM), chat.title

    def _check_lengths(self, chat, lengths):
        for length in lengths:
            assert self._elsewhere(chat.ids[:length]) == length, chat.title
            self.checked_parks += 1

    def _elsewhere(self, ids):
        """How many of these tokens a new machine gets back."""
        with self._machine(self.layout, directory=None) as newcomer:
            return newcomer.reach(ids, variant=VARIANTS)


def persist(call):
    """As a user would, try again until the store lets it succeed."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return call()
        except StorageError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STRATA_TEST_FLEET_RUNS", 2))))
@pytest.mark.slow
def test_every_acknowledged_park_can_be_restored_and_no_removed_one(bucket, s3_port, machine, run, monkeypatch, seed):
    monkeypatch.setattr(health, "FIRST_S", 0.02)
    monkeypatch.setattr(health, "LONGEST_S", 0.02)
    monkeypatch.setattr(sweeping, "SWEEP_S", 1.0)
    with ExitStack() as stack:
        layout = [HYBRID, WITH_DRAFT][seed % 2]
        fleet = Fleet(seed, layout, bucket, s3_port, machine, run, monkeypatch, stack)
        weights = {
            fleet.park_and_wait: 24,
            fleet.park_and_go_on: 1,
            fleet.park_in_an_outage: 3,
            fleet.restore: 6,
            fleet.sweep: 7,
            fleet.remove: 2,
            fleet.die: 2,
        }
        for number in range(1, STEPS + 1):
            (step,) = fleet.rng.choices(list(weights), list(weights.values()))
            step(fleet.rng.choice(fleet.engines))
            if number % 15 == 0:
                fleet.check()
        for engine in fleet.engines:
            engine.close()
        fleet.check()
        assert fleet.checked_parks
