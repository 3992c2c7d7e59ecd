"""The engine proper: one live conversation with its checkpoints, parking in RAM, and the session file."""

import hashlib
import os
import secrets
import struct
from dataclasses import dataclass, field

import numpy as np
import xxhash

ASSISTANT = b"<assistant>"
HEADER = struct.Struct("<8sIIQQQ16x")
MODEL = 0x5EED
MOST_CHECKPOINTS = 6
LEAST_ROOT_TOKENS = 2048
CHAIN_BYTES = 32


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    version: str = "1.0"
    file_version: int = 1  # Forks write others.
    drops_thinking: bool = True
    page_tokens: int = 4
    layers: int = 2  # With an indexer. A draft layer follows them.
    cell_bytes: tuple = (12, 12, 2, 2)  # Of K, V and their scales.
    indexer_row_bytes: int = 16
    state_bytes: tuple = (1000, 40, 0, 16, 8)

    @classmethod
    def reference(cls):
        """Qwen3.8-Flash-Next with int8 KV: 15,264 bytes a token, and 118 MB a state."""
        state_bytes = (117_669_888, 368_640, 18_432, 6_144, 48)
        return cls(layers=12, cell_bytes=(512, 512, 16, 16), indexer_row_bytes=512, state_bytes=state_bytes)


@dataclass(frozen=True)
class State:
    tokens: bytes = b""
    chain: bytes = bytes(CHAIN_BYTES)  # A hash of all those tokens, from which all else follows.


@dataclass
class Session:
    arrays: list  # For each layer its K, V, two scales and indexer, with no unfinished page or spare row.
    live: State = field(default_factory=State)
    checkpoints: list = field(default_factory=list)

    def resume_point(self, prompt):
        """The engine has to read at least one token."""
        usable = [each for each in (self.live, *self.checkpoints) if prompt[:-1].startswith(each.tokens)]
        return max(usable, key=lambda state: len(state.tokens), default=State())


def rows_of(seeds, layer, array, row_bytes):
    """A row for each seed, which is another in each array of each layer."""
    odd_numbers = 2 * (np.arange(row_bytes // 8 + 1, dtype="<u8") + 1000 * (5 * layer + array)) + 1
    return (seeds[:, None] * odd_numbers).view(np.uint8)[:, :row_bytes]


def counted(data, item_bytes=1):
    return [struct.pack("<Q", len(data) // item_bytes), data]


class Reader:
    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, size):
        if self.at + size > len(self.data):
            raise Refused("payload ends early")
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self):
        return int.from_bytes(self.take(8), "little")

    def counted(self, item_bytes=1):
        return self.take(item_bytes * self.number())


class Engine:
    def __init__(self, settings, parking_slots):
        self.settings, self.parking_slots = settings, parking_slots
        self.config = xxhash.xxh64_intdigest(f"{settings.version} {settings.page_tokens}".encode())
        self.session, self.parked = self.new_session(), []
        self.uses = 0

    def new_session(self):
        return Session([[bytearray() for _ in range(5)] for _ in range(self.settings.layers + 1)])

    def indexer_row_bytes(self, layer):
        return self.settings.indexer_row_bytes if layer < self.settings.layers else 0

    # Reading and answering.

    def answer(self, prompt):
        """Returns how many tokens were reused, the thinking and the reply."""
        self.uses += 1
        self.switch_for(prompt)
        resumed = self.session.resume_point(prompt)
        self.go_back_to(resumed)
        root = prompt.find(b"<user>")
        for stop in [*([root] if root >= LEAST_ROOT_TOKENS else []), prompt.rfind(ASSISTANT)]:
            if stop > len(self.session.live.tokens):
                self.read(prompt[len(self.session.live.tokens) : stop])
                self.take_checkpoint(has_root=root >= LEAST_ROOT_TOKENS)
        self.read(prompt[len(self.session.live.tokens) :])
        digest = xxhash.xxh3_128(self.session.live.chain)
        for array in (array for layer in self.session.arrays for array in layer):
            digest.update(array)
        thinking, reply = digest.hexdigest()[:20], digest.hexdigest()[20:]
        self.read(f"{thinking}</think>{reply}".encode())
        return len(resumed.tokens), thinking, reply

    def take_checkpoint(self, has_root):
        checkpoints = self.session.checkpoints
        checkpoints.append(self.session.live)
        if len(checkpoints) > MOST_CHECKPOINTS:
            del checkpoints[1 if has_root else 0]

    def switch_for(self, prompt):
        """A request for another conversation parks the live one. A restore does not."""

        def usable_tokens(session):
            return len(session.resume_point(prompt).tokens)

        outgoing = self.session
        best = max(self.parked, key=usable_tokens, default=None)
        last_checkpoint = outgoing.checkpoints[-1] if outgoing.checkpoints else outgoing.live
        if best and usable_tokens(best) > usable_tokens(outgoing):
            self.parked.remove(best)
            self.session = best
        elif self.parking_slots and usable_tokens(outgoing) < len(last_checkpoint.tokens):
            arrays = [[bytearray(array) for array in layer] for layer in outgoing.arrays]
            self.session = Session(arrays, outgoing.live, list(outgoing.checkpoints))
        if self.session is not outgoing and outgoing.live.tokens:
            self.parked = [*self.parked, outgoing][-self.parking_slots :]

    def go_back_to(self, state):
        session, tokens = self.session, len(state.tokens)
        session.live = state
        session.checkpoints = [each for each in session.checkpoints if state.tokens.startswith(each.tokens)]
        for number, (*paged, indexer) in enumerate(session.arrays):
            for array, cell_bytes in zip(paged, self.settings.cell_bytes, strict=True):
                del array[tokens * cell_bytes :]
            del indexer[tokens // 4 * self.indexer_row_bytes(number) :]

    def read(self, text):
        session, chain, chains = self.session, self.session.live.chain, []
        for byte in text:
            chain = hashlib.sha256(chain + bytes([byte])).digest()
            chains.append(chain[:8])
        seeds = np.frombuffer(b"".join(chains), "<u8")
        completes_row = (len(session.live.tokens) + 1 + np.arange(len(text))) % 4 == 0
        for number, layer in enumerate(session.arrays):
            for index, size in enumerate([*self.settings.cell_bytes, self.indexer_row_bytes(number)]):
                rows = rows_of(seeds, number, index, size)
                layer[index] += (rows[completes_row] if index == 4 else rows).tobytes()
        session.live = State(session.live.tokens + text, chain)

    # The session file. Strata's hash is nearly XXH64, and `serve` never computes it, so XXH64 itself will do.

    def state_pieces(self, state):
        noise = np.random.default_rng(list(state.chain))
        first, *others = self.settings.state_bytes
        arrays = [state.chain + noise.bytes(first - CHAIN_BYTES), *map(noise.bytes, others)]
        ids = np.frombuffer(state.tokens, np.uint8).astype("<i4").tobytes()
        pieces = [*counted(ids, 4), *counted(b"", 16)]
        return [*pieces, *(piece for array in arrays for piece in counted(array)), struct.pack("<Q", self.uses)]

    def layer_pieces(self, number):
        """The cells past the last token and the indexer's spare row hold anything, as does the draft's last cell."""
        settings, tokens = self.settings, len(self.session.live.tokens)
        *paged, indexer = self.session.arrays[number]
        cells = -(-tokens // settings.page_tokens) * settings.page_tokens
        row_bytes = self.indexer_row_bytes(number)
        indexer_rows = tokens // 4 + 1 if row_bytes else 0
        pieces = [struct.pack("<7q", 1, cells, 2, 256, settings.page_tokens, indexer_rows, row_bytes // 4)]
        set_cells = tokens if row_bytes else tokens - 1
        for array, cell_bytes in zip(paged, settings.cell_bytes, strict=True):
            unset = secrets.token_bytes((cells - set_cells) * cell_bytes)
            pieces += [struct.pack("<Q", cells * cell_bytes), memoryview(array)[: set_cells * cell_bytes], unset]
        return [*pieces, struct.pack("<Q", indexer_rows * row_bytes), indexer, secrets.token_bytes(row_bytes)]

    def save(self, path):
        session, settings = self.session, self.settings
        if not session.live.tokens:
            raise Refused("no complete session to save")
        deepest = session.checkpoints[-1:]
        payload = [struct.pack("<21q", *range(18), 0, settings.layers, 0), *self.state_pieces(session.live)]
        payload += [struct.pack("<Q", len(deepest)), *(piece for each in deepest for piece in self.state_pieces(each))]
        payload.append(struct.pack("<Q", len(session.arrays)))
        payload += [piece for number in range(len(session.arrays)) for piece in self.layer_pieces(number)]
        header = HEADER.pack(b"STRSESS\1", settings.file_version, 64, MODEL, self.config, sum(map(len, payload)))
        digest, temporary = xxhash.xxh64(), path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")
        with temporary.open("xb") as file:
            file.write(header + xxhash.xxh64_digest(header))
            for piece in payload:
                digest.update(piece)
                file.write(piece)
            file.write(digest.digest() + b"STRSEND\1")
        os.replace(temporary, path)
        return {"n_saved": len(session.live.tokens), "n_written": path.stat().st_size}

    def check_file(self, path, data):
        magic, version, _, model, config, length = HEADER.unpack(bytes(data[:56]).ljust(56))
        checks = {
            "not a regular file with one name": not path.is_symlink() and path.stat().st_nlink == 1,
            "size": len(data) >= 80,
            "magic": magic == b"STRSESS\1",
            "header checksum mismatch": data[56:64] == xxhash.xxh64_digest(data[:56]),
            "unsupported version": version == self.settings.file_version,
            "model fingerprint differs": model == MODEL,
            "config fingerprint differs": config == self.config,
            "size does not match the header": len(data) == 80 + length,
            "payload checksum mismatch": data[-16:-8] == xxhash.xxh64_digest(data[64:-16]),
            "bad end marker": data[-8:] == b"STRSEND\1",
        }
        for fault, has_passed in checks.items():
            if not has_passed:
                raise Refused(f"session file: {fault}")

    @staticmethod
    def read_state(reader):
        tokens = np.frombuffer(reader.counted(4), "<i4").astype(np.uint8).tobytes()
        reader.counted(16)
        first, *_ = [reader.counted() for _ in range(5)]
        reader.number()
        return State(tokens, bytes(first[:CHAIN_BYTES]))

    def restore(self, path):
        data = memoryview(path.read_bytes())
        self.check_file(path, data)
        reader = Reader(data[64 + 21 * 8 : -16])
        live = self.read_state(reader)
        checkpoints = [self.read_state(reader) for _ in range(reader.number())]
        arrays = []
        for _ in range(reader.number()):
            reader.take(7 * 8)
            arrays.append([bytearray(reader.counted()) for _ in range(5)])
        self.session = Session(arrays, live, checkpoints)
        self.go_back_to(live)
        self.complete_draft()
        return {"n_restored": len(live.tokens), "n_read": len(data)}

    def complete_draft(self):
        """The draft's last cell was not in the file. It follows from the state, as each cell does."""
        seed, number = np.frombuffer(self.session.live.chain[:8], "<u8"), self.settings.layers
        for index, size in enumerate(self.settings.cell_bytes):
            self.session.arrays[number][index][-size:] = rows_of(seed, number, index, size).tobytes()
