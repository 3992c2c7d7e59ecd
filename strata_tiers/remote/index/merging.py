"""Puts a conversation's branch into a page, beside the others and in place of its own earlier turns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...conversations.checkpoints import least_missed
from .pages import Branch, Page, State


class Merged(NamedTuple):
    page: Page
    branch: Branch  # With what it has taken over.
    garbage: set[bytes]


def _thinned(own: Sequence[State], inherited: Iterable[State], most: int) -> tuple[State, ...]:
    """States that this machine lacks are another's, or were thinned here. They stay for as long as there is room.

    The first always stays: it is likely to be a system prompt's, on which other conversations stand.
    """
    states = {state.position: state for state in (*inherited, *own)}
    others = set(sorted(states)[1:-1]) - {state.position for state in own}
    while len(states) > most:
        candidates = [each for each in others if not states[each].is_kept or len(states) > 2 * most]
        if not candidates:
            break
        others.remove(position := least_missed(sorted(states), sorted(candidates)))
        del states[position]
    return tuple(sorted(states.values()))


def _with_longer_sides(branch: Branch, other: Branch) -> Branch:
    if other.sides and (not branch.sides or other.sides[-1].position > branch.sides[-1].position):
        return replace(branch, sides=other.sides, signatures=other.signatures)
    return branch


def merge(page: Page, mine: Branch, before: Branch | None, covers: Callable[[Branch], bool], most: int) -> Merged:
    """`before` is this conversation's branch in the page before. `covers` says whether a branch ends in a tail whose
    bytes begin one of `mine`'s chunks. `most` is how many states a conversation keeps."""
    earlier = [old for old in page.branches if mine.begins_with(old) or covers(old)]
    later = [old for old in page.branches if old not in earlier and old.begins_with(mine)]
    others = [old for old in page.branches if old not in earlier and old not in later]
    inherited = earlier or ([before] if before and not later else [])
    states = [state for old in inherited for state in old.states]
    same = [old for old in earlier if old.chunks == mine.chunks]
    merged = replace(
        mine, states=_thinned(mine.states, states, most), title=mine.title or b"".join(old.title for old in same[:1])
    )
    for old in inherited:
        merged = _with_longer_sides(merged, old)
    hosts = [
        _with_longer_sides(replace(old, states=_thinned([*old.states, *mine.states], (), most)), mine) for old in later
    ]
    kept = [*(hosts or [merged]), *others]
    # Only a conversation that has gone on leaves garbage. Later pages may need all of a branch that has not.
    garbage = set[bytes]().union(*(old.ids for old in inherited if not same))
    if garbage:
        garbage = garbage.difference(merged.ids, *(branch.ids for branch in kept))
    return Merged(page.with_branches(kept), merged, garbage)
