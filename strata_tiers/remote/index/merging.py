"""Puts a conversation's branch into a page: beside other conversations, and in place of its own earlier turns.

These are pure functions. The caller writes the page, and calls them again if another machine was quicker.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ...conversations.checkpoints import least_missed
from .pages import Branch, ListedState, Page


@dataclass(frozen=True)
class Outgrown:
    """A tail, a side or a state that an earlier turn had, and the conversation no longer needs."""

    position: int
    ids: tuple[bytes, ...]  # A state has several.
    is_kept: bool = False


@dataclass(frozen=True)
class Merged:
    page: Page
    branch: Branch  # The writer's, with the states and sides that it has taken over.
    outgrown: list[Outgrown]


@dataclass(frozen=True)
class Merger:
    """What is the same for all pages of one upload."""

    most_states: int  # How many a conversation keeps.
    sides_end: int  # The token up to which the writer has optional rows, in whichever page that lies.
    no_longer_kept: Collection[ListedState]  # The writer's states whose mark it takes back.
    # Whether a page's branch ends in a tail whose bytes are the beginning of one of the writer's chunks.
    covers_tail: Callable[[Page, Branch], bool]

    def merge(self, page: Page, mine: Branch, before: Branch | None) -> Merged:
        """`before` is this conversation's merged branch in the page before, if that has just been written."""
        earlier_turns: list[Branch] = []
        later_turns: list[Branch] = []
        others: list[Branch] = []
        for old in page.branches:
            if mine.begins_with(old) or self.covers_tail(page, old):
                earlier_turns.append(old)
            elif old.begins_with(mine):
                later_turns.append(old)
            else:
                others.append(old)

        predecessors = earlier_turns
        if before and not earlier_turns and not later_turns:  # The conversation has just grown into this page.
            predecessors = [before]
        twins = [old for old in earlier_turns if old.chunks == mine.chunks]
        merged = self._inherit(mine, predecessors, twins)

        # Where another machine has gone further already, its branch stands for ours, and gets our states.
        own = [self._add_to_later_turn(old, mine) for old in later_turns] or [merged]
        # A conversation outgrows nothing in a page in which it has not grown. Later pages may need all that is there.
        outgrown = [] if twins else _outgrown(page, predecessors, [merged, *own, *others])
        return Merged(page.with_branches([*own, *others], spared=own[0]), merged, outgrown)

    def _inherit(self, mine: Branch, predecessors: Sequence[Branch], twins: Sequence[Branch]) -> Branch:
        inherited_states = [state for old in predecessors for state in old.states]
        own_states = self._with_marks_of(inherited_states, mine.states)
        merged = replace(mine, states=_thinned(own_states, inherited_states, self.most_states))
        if twins and not mine.title:
            merged = replace(merged, title=twins[0].title)
        for old in predecessors:
            # A side that ours will replace in a later page goes now, which saves writing this page again.
            if twins or old.sides_end > self.sides_end:
                merged = _with_longer_sides(merged, old)
        return merged

    def _add_to_later_turn(self, later: Branch, mine: Branch) -> Branch:
        states = {state.position: state for state in (*later.states, *self._with_marks_of(later.states, mine.states))}
        return _with_longer_sides(replace(later, states=tuple(sorted(states.values()))), mine)

    def _with_marks_of(self, listed: Iterable[ListedState], own: Iterable[ListedState]) -> list[ListedState]:
        """A state stays kept if another machine has marked it so, though this one has not."""
        kept = {state.pieces for state in listed if state.is_kept}
        return [
            replace(state, is_kept=True) if state.pieces in kept and state not in self.no_longer_kept else state
            for state in own
        ]


def _thinned(own: Sequence[ListedState], inherited: Iterable[ListedState], most: int) -> tuple[ListedState, ...]:
    """All own states stay. An inherited one is another machine's, or was thinned here, and stays while there is room.

    The first always stays: it is likely to be a system prompt's, on which other conversations stand. As in a
    directory, kept states go only when there are twice too many.
    """
    states = {state.position: state for state in (*inherited, *own)}
    may_go = set(sorted(states)[1:-1]) - {state.position for state in own}
    while len(states) > most:
        candidates = [position for position in may_go if not states[position].is_kept or len(states) > 2 * most]
        if not candidates:
            break
        position = least_missed(sorted(states), sorted(candidates))
        may_go.remove(position)
        del states[position]
    return tuple(sorted(states.values()))


def _with_longer_sides(branch: Branch, other: Branch) -> Branch:
    if other.sides_end > branch.sides_end:
        return replace(branch, sides=other.sides, signatures=other.signatures)
    return branch


def _outgrown(page: Page, predecessors: Sequence[Branch], staying: Sequence[Branch]) -> list[Outgrown]:
    candidates = []
    for old in predecessors:
        if old in page.branches:  # A branch from the page before ends in a whole chunk, which is never replaced.
            candidates.append(Outgrown(page.end_of(old), (old.chunks[-1],)))
        candidates += [Outgrown(state.position, state.pieces, state.is_kept) for state in old.states]
        candidates += [Outgrown(side.position, (side.id,)) for side in old.sides]
    named = {id for branch in staying for id in branch.ids} if candidates else set()
    return [each for each in dict.fromkeys(candidates) if each.ids[0] not in named]


def retire(page: Page, outgrown: Iterable[Outgrown], own_chunks: Collection[bytes]) -> Page:
    """Take outgrown objects out of their home page, and list them there as retired.

    Only the branches that lie on the writer's own path are changed. An object that another conversation still names
    is not retired. Nor is a state that someone has marked as kept since the writer last saw it.
    """
    was_kept = {each.ids[0]: each.is_kept for each in outgrown}

    def stays(state: ListedState) -> bool:
        first = state.pieces[0]
        return first not in was_kept or (state.is_kept and not was_kept[first])

    branches = []
    for branch in page.branches:
        if branch.chunks[-1] in own_chunks:
            states = tuple(filter(stays, branch.states))
            sides = tuple(side for side in branch.sides if side.id not in was_kept)
            branch = replace(branch, states=states, sides=sides)
        branches.append(branch)
    page = replace(page, branches=tuple(branches))
    named = page.named_ids()
    return page.with_retired([id for id in was_kept if id not in named])
