"""What lies along a prompt in the prefix tree: the states from which it could resume, and the branches that leave it.

dead_branches.py judges those branches. Call it in a transaction.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ..blocks.entry import Entry
from ..blocks.keys import CHUNK
from .index import Agreement, Index, states_on
from .prompt import Prompt


@dataclass
class Survey:
    states: list[Entry] = field(default_factory=list)
    # For each branch, the chunk in which it leaves the prompt. A branch that shares no token at all is left out.
    departures: list[Agreement] = field(default_factory=list)


def survey(index: Index, root: Entry | None, prompt: Prompt) -> Survey:
    """Follow every stored copy of the prompt's tokens, whatever its KV bytes are."""
    found = Survey()
    if not root:
        return found
    followed = [entry for level in index.levels(root, prompt) for entry in level]
    is_followed = set(followed)
    for parent in followed:
        if len(parent.children) == 1 and next(iter(parent.children)) in is_followed:
            continue  # Its only child is the prompt's next chunk, as is nearly always so.
        found.states += states_on(parent, parent.position)
        for child in index.children(parent, prompt):
            if child.kind != CHUNK or child in is_followed:
                continue
            reach = prompt.agreement(parent.position, child.token_ids, child.media_hashes)
            found.states += states_on(child, reach)
            differs = reach < child.position and reach < prompt.length  # Neither is simply the other's beginning.
            if reach and differs and not child.replacement():
                found.departures.append(Agreement(child, reach))
    return found
