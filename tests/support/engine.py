"""An engine with no model, which checks every byte that it restores."""

import zlib

import numpy as np

from strata_tiers import Config, Identity, Layout, Part, TieredCache
from strata_tiers.blocks import invariants
from strata_tiers.stress import synthetic
from strata_tiers.transfer.machine import Machine
from strata_tiers.transfer.portable import PortableCopier

BLOCK = 4096
ROWS = {"k": ((2, 4, 8), "float16"), "v": ((2, 4, 8), "float16")}
STATE = {"recurrent": ((3, 500), "float32"), "position": ((), "int64")}
CHUNK = 16  # Tokens to a block, for the two layouts below.
ATTENTION = Layout(ROWS)
TWO_CARDS = Layout({name: Part(*ROWS[name], stage=stage) for stage, name in enumerate(ROWS)})
HYBRID = Layout(ROWS, STATE)
DRAFT = {"draft_k": Part((24,), "int8", optional=True), "draft_v": Part((10,), "float32", optional=True)}
WITH_DRAFT = Layout(ROWS | DRAFT)
# Chunks of several blocks, rows that straddle blocks, and a row per four tokens.
AWKWARD = Layout({"k": ((333,), "uint8"), "v": ((7, 11), "float32"), "index": Part((50,), "int16", every=4)} | DRAFT)
EVERYTHING = Layout(dict(AWKWARD.per_token), STATE)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 50_000, count).tolist()


def stepped(disk=None, **more):
    """A machine with no threads, on which a test repeats exactly."""
    if disk:
        more["disk"] = disk
    return Machine(copier=lambda disk: PortableCopier(disk, 0), threads=False, **more)


class Engine:
    check_at_end = True

    def __init__(self, directory, layout=ATTENTION, model="model", machine=None, **settings):
        self.layout = layout
        self.identity = model if isinstance(model, Identity) else Identity(model)
        defaults = {"block": BLOCK, "ram": 256 * BLOCK, "disk": 1024 * BLOCK, "vram": 0, "warm": False}
        self.config = Config(directory, **defaults | settings)
        self.cache = TieredCache(self.config, self.identity, layout, _machine=machine)
        self.backend = self.cache._backend
        self.manager = self.cache._manager

    @property
    def shared(self):
        """The manager's insides, once the catalog is loaded."""
        self.manager.gate.wait_for_catalog()
        return self.manager._shared

    @property
    def remote(self):
        """The parts of its remote tier."""
        return self.backend._remote._context

    def hashes(self, ids, media=(), salt=None, variant=0):
        """What the synthetic KV follows from. Another `variant` gives other bytes for the same tokens."""
        seed = zlib.crc32(repr((self.identity.model, self.identity.settings, salt, variant)).encode())
        return synthetic.prefix_hashes(ids, media, seed)

    def rows(self, ids):
        """The rows of these tokens, on the host."""
        return synthetic.rows(self.layout, self.hashes(ids))

    def park(self, ids, *, media=(), salt=None, variant=0, state=True, draft=True, **more):
        hashes = self.hashes(ids, media, salt, variant)
        kv = synthetic.rows(self.layout, hashes)
        kv = {name: rows for name, rows in kv.items() if draft or not self.layout.per_token[name].optional}
        state = synthetic.state(self.layout, hashes) if state and len(ids) else None
        kv = self.to_device(kv)
        if state:
            state = self.to_device(state)
        return self.cache.park(ids, kv, state, media=media, salt=salt, **more)

    def restore(self, prompt, *, media=(), salt=None, variant=0):
        """Restores, and asserts that the bytes are those of `variant`, or of one of several."""
        kv = self.to_device(synthetic.blank_rows(self.layout, len(prompt)))
        state = self.to_device(synthetic.blank_state(self.layout))
        restored = self.cache.restore(prompt, kv, state, media=media, salt=salt)
        kv = self.to_host(kv)
        state = self.to_host(state)
        variants = [variant] if isinstance(variant, int) else variant
        assert any(self.is_exact(restored, kv, state, self.hashes(prompt, media, salt, each)) for each in variants)
        return restored

    def reach(self, ids, **more):
        """How many of these tokens a longer prompt gets back."""
        return self.restore([*ids, 0], **more).tokens

    def is_exact(self, restored, kv, state, hashes):
        expected = synthetic.rows(self.layout, hashes, 0, restored.tokens)
        for name, first in restored.missing.items():
            expected[name][first // self.layout.per_token[name].every :] = 0
        if not all(synthetic.same_bytes(kv[name][: len(rows)], rows) for name, rows in expected.items()):
            return False
        if not restored.tokens:  # After a miss, each state is zeroed or still blank.
            return all(set(array.tobytes()) in ({0}, {0xA5}) for array in state.values())
        expected = synthetic.state(self.layout, hashes, restored.tokens)
        return all(synthetic.same_bytes(state[name], array) for name, array in expected.items())

    def to_device(self, arrays):
        return arrays

    def to_host(self, arrays):
        return arrays

    def come_to_rest(self):
        self.backend.come_to_rest()

    def check(self):
        invariants.check(self.manager)

    def stats(self):
        return self.cache.stats()

    def close(self):
        return self.cache.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
