"""How large a stress run is: the profile's own size where the machine has room, and else scaled down."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..config import Config
from ..layout import Layout
from ..tiers import capacity
from .devices import STAND_IN, cuda_devices
from .synthetic import reference_layout

GIB = 1 << 30
FULL_TOKENS = 262_144
# Each profile's stages, and the memory of each card.
PROFILES = {"rtx3090": (1, 24 * GIB), "rtx3080x2": (2, 20 * GIB)}
_SMALL_SHRINK, _SMALL_TOKENS, _LEAST_TOKENS = 16, 16_384, 1024
_CUDA_CONTEXT_BYTES = GIB // 2


@dataclass(frozen=True)
class Plan:
    directory: str
    profile: str
    processes: int
    stages: int
    cuda: bool
    shrink: int
    tokens: int
    note: str = ""

    @property
    def layout(self) -> Layout:
        return reference_layout(self.stages, self.shrink)

    @property
    def row_bytes(self) -> int:
        """Of the longest conversation."""
        return self.tokens * sum(part.row_bytes // part.every for part in self.layout.per_token.values())

    @property
    def conversation_bytes(self) -> int:
        return self.row_bytes + 8 * sum(part.row_bytes for part in self.layout.per_state.values())

    def config(self, *, roomy: bool) -> Config:
        """A roomy quota holds all that the workers keep, so nothing acknowledged may go. RAM holds half of a
        conversation, and VRAM a sixteenth."""
        block = (2 << 20) // self.shrink
        margin = 32 * block
        disk = (3 * self.processes if roomy else self.processes + 1) * (self.conversation_bytes + margin)
        ram, vram = self.conversation_bytes // 2 + 2 * margin, self.row_bytes // 16 + 8 * block
        return Config(self.directory, block=block, ram=ram, vram=vram, disk=disk, checkpoints=3, io_timeout_s=120)


def _fits(plan: Plan, card_bytes: int) -> bool:
    config = plan.config(roomy=True)
    engine_bytes = plan.processes * plan.row_bytes * 3 // 2
    ram_bytes = plan.processes * (int(config.ram) + plan.conversation_bytes // 8) + engine_bytes * (not plan.cuda)
    vram_bytes = engine_bytes // plan.stages + plan.processes * (int(config.vram) + _CUDA_CONTEXT_BYTES)
    has_disk = int(config.disk) <= capacity.spare_disk_bytes(Path(plan.directory))
    return has_disk and ram_bytes <= capacity.free_ram_bytes() and (not plan.cuda or vram_bytes <= card_bytes)


def make_plan(directory: Path, profile: str, processes: int, most_tokens: int | None, full: bool) -> Plan:
    devices = cuda_devices()
    stages, card_bytes = PROFILES.get(profile, (min(2, len(devices)) or 1, 1 << 60))
    notes = []
    if devices:
        from ..transfer.cuda import free_bytes

        if stages > len(devices):
            stages = len(devices)
            notes.append("one GPU serves both stages")
        card_bytes = min(card_bytes, *map(free_bytes, range(stages)))
    small = not full and (not devices or STAND_IN in devices)
    if not devices:
        notes.append("no GPU: VRAM is emulated in host memory, and the GPU ordering scenarios are skipped")
    if STAND_IN in devices:
        notes.append("the devices are a CUDA stand-in: no figure here is a GPU's")
    shrink, tokens = _SMALL_SHRINK if small else 1, most_tokens or (_SMALL_TOKENS if small else FULL_TOKENS)

    def plan() -> Plan:
        return Plan(str(directory), profile, processes, stages, bool(devices), shrink, tokens, "; ".join(notes))

    while tokens > _LEAST_TOKENS and not _fits(plan(), card_bytes):
        tokens //= 2
    if small or tokens < FULL_TOKENS:
        notes.append(f"scaled down to {tokens} tokens" + f" and 1/{shrink} of the layout's width" * small)
    return plan()
