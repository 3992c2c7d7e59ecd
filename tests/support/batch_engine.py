"""A small batched, pipelined engine whose every token depends on every byte of its rows and state."""

import hashlib

import numpy as np

from strata_tiers import Layout, Part, Slot, Slots
from strata_tiers.stress import synthetic

LAYOUT = Layout(
    {"k": ((64,), "uint8"), "index": Part((64,), "uint8", every=4), "draft": Part((32,), "uint8", optional=True)},
    {"recurrent": ((5000,), "uint8")},
)
SOLO = 4  # The slot of the solo path.
PADDING = 0  # The token that a slot with no request runs.


def run_token(slot, position, token):
    """Writes the token's rows and the new state into the slot, and returns the token that follows."""
    counts = {name: position // part.every for name, part in LAYOUT.per_token.items()}
    seen = [slot.kv[name][:count].tobytes() for name, count in counts.items()]
    state = slot.state["recurrent"].tobytes() if position else b""
    noise = np.frombuffer(hashlib.shake_128(b"".join([b"%d" % token, state, *seen])).digest(5200), np.uint8)
    slot.state["recurrent"][:] = noise[:5000]
    for name, count in counts.items():
        slot.kv[name][count] = noise[5000 + len(name) :][: slot.kv[name].shape[1]]
    return 1 + int(noise[-1])


def new_slot(group=0):
    return Slot(synthetic.blank_rows(LAYOUT, 600), synthetic.blank_state(LAYOUT), group=group)


def uncached(prompt, count):
    """The prompt and `count` more tokens, as an engine with no cache generates them."""
    slot = new_slot()
    tokens = list(prompt)
    for position in range(len(prompt) + count - 1):
        following = run_token(slot, position, tokens[position])
        if position == len(tokens) - 1:
            tokens.append(following)
    return tokens


class BatchEngine:
    """Four slots in two groups, and a solo path. A step is launched, and takes effect only when its group drains."""

    def __init__(self, cache):
        self.cache = cache
        self.rows = [new_slot(index // 2) for index in range(5)]
        self.slots = Slots(cache, self.rows, self.drain)
        self.tokens = {}
        self.in_flight = {}

    def admit(self, index, request):
        restored = self.slots.admit(index, request)
        position = restored.tokens
        end = len(request.prompt) - 1
        while position < end:
            stop = self.cache.next_checkpoint(position, end)
            for at in range(position, stop):
                run_token(self.rows[index], at, request.prompt[at])
            position = stop
            self.slots.checkpoint(index, position)
        self.tokens[index] = list(request.prompt)
        return restored.tokens

    def step(self, group):
        self.drain(group)
        self.slots.before_step(group)
        self.in_flight[group] = {
            index: self.tokens.get(index) for index, row in enumerate(self.rows) if row.group == group
        }

    def drain(self, group):
        for index, tokens in self.in_flight.pop(group, {}).items():
            if tokens is None:
                run_token(self.rows[index], 0, PADDING)
            else:
                tokens.append(run_token(self.rows[index], len(tokens) - 1, tokens[-1]))

    def finish(self, index):
        """The last step is still in flight: its input is known, and its rows are not there yet."""
        assert index in self.in_flight[self.rows[index].group]
        tokens = self.tokens.pop(index)
        self.slots.finish(index, tokens)
        return tokens

    def cancel(self, index):
        self.slots.cancel(index)
        return self.tokens.pop(index)

    def move(self, source, target):
        def copy():
            for mine, theirs in (
                (self.rows[source].kv, self.rows[target].kv),
                (self.rows[source].state, self.rows[target].state),
            ):
                for name in mine:
                    theirs[name][...] = mine[name]

        self.slots.move(source, target, copy)
        self.tokens[target] = self.tokens.pop(source)
