"""How large a stress run is: the profile's own size where the machine has room, and else scaled down."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..config import Config
from ..layout import Layout
from ..tiers import capacity
from .devices import STAND_IN, cuda_devices
from .synthetic import reference_layout

GIB = 1 << 30
FULL_TOKENS = 262_144
_LEAST_TOKENS = 1024
# With no real GPU, a run is this small unless the full size is asked for.
_SMALL_SHRINK = 16
_SMALL_TOKENS = 16_384
_FULL_BLOCK_BYTES = 2 << 20
_CUDA_CONTEXT_BYTES = GIB // 2
_NO_LIMIT = 1 << 60


class Profile(NamedTuple):
    """The GPUs that a run is meant for."""

    stages: int  # One on each card.
    card_bytes: int


PROFILES = {"rtx3090": Profile(1, 24 * GIB), "rtx3080x2": Profile(2, 20 * GIB)}


@dataclass(frozen=True)
class Plan:
    """Workers get it as JSON, so its fields are plain values."""

    directory: str
    profile: str
    processes: int
    stages: int
    cuda: bool
    shrink: int  # It divides the layout's widths and the block's size.
    tokens: int  # Of the longest conversation.
    note: str = ""  # Tells the user how the run falls short of its profile.

    @property
    def layout(self) -> Layout:
        return reference_layout(self.stages, self.shrink)

    @property
    def row_bytes(self) -> int:
        """The bytes of all the rows of the longest conversation."""
        return self.tokens * sum(part.row_bytes // part.every for part in self.layout.per_token.values())

    @property
    def conversation_bytes(self) -> int:
        """Those rows, and room for eight states."""
        return self.row_bytes + 8 * sum(part.row_bytes for part in self.layout.per_state.values())

    def config(self, *, roomy: bool) -> Config:
        """A worker's config. RAM holds half of a conversation and VRAM a sixteenth, so that both must evict.

        A roomy quota holds all that the workers keep, so nothing acknowledged may go. The other makes the disk evict.
        """
        block = _FULL_BLOCK_BYTES // self.shrink
        margin = 32 * block
        conversations_on_disk = 3 * self.processes if roomy else self.processes + 1
        disk = conversations_on_disk * (self.conversation_bytes + margin)
        ram = self.conversation_bytes // 2 + 2 * margin
        vram = self.row_bytes // 16 + 8 * block
        return Config(self.directory, block=block, ram=ram, vram=vram, disk=disk, checkpoints=3, io_timeout_s=120)


def _fits(plan: Plan, card_bytes: int) -> bool:
    """Whether this machine has the disk, the RAM and the VRAM for all the workers."""
    config = plan.config(roomy=True)
    if int(config.disk) > capacity.spare_disk_bytes(Path(plan.directory)):
        return False
    engine_bytes = plan.processes * plan.row_bytes * 3 // 2  # The engines' own arrays.
    ram_bytes = plan.processes * (int(config.ram) + plan.conversation_bytes // 8)
    if plan.cuda:
        vram_bytes = engine_bytes // plan.stages + plan.processes * (int(config.vram) + _CUDA_CONTEXT_BYTES)
        if vram_bytes > card_bytes:
            return False
    else:
        ram_bytes += engine_bytes
    return ram_bytes <= capacity.free_ram_bytes()


def make_plan(directory: Path, profile: str, processes: int, most_tokens: int | None, full: bool) -> Plan:
    """A `profile` that is not among `PROFILES` takes the cards as they are."""
    devices = cuda_devices()
    this_machine = Profile(stages=2 if len(devices) >= 2 else 1, card_bytes=_NO_LIMIT)
    stages, card_bytes = PROFILES.get(profile, this_machine)
    notes = []
    if devices:
        from ..transfer.cuda import free_bytes

        if stages > len(devices):
            stages = len(devices)
            notes.append("one GPU serves both stages")
        card_bytes = min(card_bytes, *map(free_bytes, range(stages)))
    else:
        notes.append("no GPU: VRAM is emulated in host memory, and the GPU ordering scenarios are skipped")
    if STAND_IN in devices:
        notes.append("the devices are a CUDA stand-in: no figure here is a GPU's")

    has_real_gpu = bool(devices) and STAND_IN not in devices
    is_small = not full and not has_real_gpu
    shrink = _SMALL_SHRINK if is_small else 1
    usual_tokens = _SMALL_TOKENS if is_small else FULL_TOKENS
    plan = Plan(str(directory), profile, processes, stages, bool(devices), shrink, most_tokens or usual_tokens)
    while plan.tokens > _LEAST_TOKENS and not _fits(plan, card_bytes):
        plan = replace(plan, tokens=plan.tokens // 2)
    if is_small:
        notes.append(f"scaled down to {plan.tokens} tokens and 1/{shrink} of the layout's width")
    elif plan.tokens < FULL_TOKENS:
        notes.append(f"scaled down to {plan.tokens} tokens")
    return replace(plan, note="; ".join(notes))
