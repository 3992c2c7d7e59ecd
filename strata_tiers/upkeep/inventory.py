"""The conversations in a prefix tree, as `ls`, `show` and `stats` describe them. Nothing here changes the tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import Any

from ..blocks.descriptions import unpack_facts
from ..blocks.entry import PARTIAL, Entry
from ..blocks.keys import STATE, model_of
from ..blocks.tree import PrefixTree
from ..blocks.walking import attachments_of, is_link, links_to
from ..config.text import printable
from ..conversations.prompt import equal_tokens
from ..errors import UsageError
from .branches import links_of
from .paths import Paths
from .sessions import Line, sessions, title_of_lines

_ID_DIGITS = 12
_LEAST_ID_DIGITS = 4
_IDENTITY_DIGITS = 8
NS_PER_S = 1e9


def conversation_id(end: Entry) -> str:
    return end.key.hex()[:_ID_DIGITS]


def identity_of(root: Entry) -> str:
    """A root has its identity's digest in place of media hashes."""
    return root.media_hashes.hex()[:_IDENTITY_DIGITS]


@dataclass(frozen=True)
class Summary:
    """What `ls` says of a conversation, or of one thread."""

    model: str
    tokens: int
    states: int
    bytes: int  # Including what it shares with others.
    used_at: float
    title: str
    identity: str
    branches: int  # Dead ones.


@dataclass(frozen=True)
class ThreadSummary(Summary):
    """A subagent or a side request of a session, or an earlier main thread. It is removed only with its session."""

    kind: str


@dataclass(frozen=True)
class ListedConversation(Summary):
    """A path from a root to an end, with its dead branches.

    For a client's session, that path is the main thread. The states, the bytes, the time and the dead branches then
    cover its other threads too.
    """

    id: str
    ends: Sequence[Entry] = field(repr=False)  # The latest of the main thread first.
    session: str = ""  # A digest of the client's id, if it has one.
    threads: Sequence[ThreadSummary] = ()  # All but the main one.
    pinned: bool = False

    def report(self) -> dict[str, Any]:
        summary = {each.name: getattr(self, each.name) for each in fields(Summary)}
        threads = [{"kind": thread.kind, **asdict(thread)} for thread in self.threads]
        return {"id": self.id, **summary, "session": self.session, "threads": threads, "pinned": self.pinned}


def entries_of(ends: Iterable[Entry]) -> set[Entry]:
    """The links that lead to these ends, with their states and sides."""
    return {each for link in links_to(ends) for each in (link, *attachments_of(link))}


def is_state(entry: Entry) -> bool:
    """Whether it is a state's last piece, which stands for the whole state."""
    return entry.kind == STATE and not entry.flags & PARTIAL


def states_of(end: Entry) -> list[Entry]:
    """The states from which a conversation can resume. A shared prefix's may hang on another branch's chunk."""
    states = []
    for link in filter(is_link, end.lineage()):
        assert link.parent
        for sibling in links_of(link.parent):
            reach = link.parent.position + equal_tokens(link.token_ids, 0, sibling.token_ids)
            states += [each for each in attachments_of(sibling) if is_state(each) and each.position <= reach]
    return states


def conversations(tree: PrefixTree) -> list[ListedConversation]:
    """The most recently used first."""
    weigh = cache(_weight)  # Many conversations share the links of a system prompt.
    pinned = tree.user_pins.covered()
    found = [_conversation(lines, weigh, pinned) for lines in sessions(tree.roots)]
    return sorted(found, key=lambda each: -each.used_at)


@dataclass(frozen=True)
class _Weight:
    bytes: int
    states: int


def _weight(link: Entry) -> _Weight:
    if not is_link(link):  # A root, whose own bytes are no conversation's.
        return _Weight(0, 0)
    hanging = attachments_of(link)
    return _Weight(link.size + sum(each.size for each in hanging), sum(map(is_state, hanging)))


def _summary(lines: Sequence[Line], weigh: Callable[[Entry], _Weight]) -> Summary:
    """The first line's model and length, with the totals of all the lines."""
    first = lines[0]
    ends = [end for line in lines for end in line.ends]
    weights = [weigh(link) for link in links_to(ends)]
    return Summary(
        model=model_of(first.root),
        tokens=first.ends[0].position,
        states=sum(weight.states for weight in weights),
        bytes=sum(weight.bytes for weight in weights),
        used_at=max(each.used_at for end in ends for each in (end, *attachments_of(end))) / NS_PER_S,
        title=title_of_lines(lines),
        identity=identity_of(first.root),
        branches=len(ends) - len(lines),
    )


def _conversation(lines: Sequence[Line], weigh: Callable[[Entry], _Weight], pinned: set[Entry]) -> ListedConversation:
    main, *others = lines
    return ListedConversation(
        **vars(_summary(lines, weigh)),
        id=conversation_id(main.ends[0]),
        ends=[end for line in lines for end in line.ends],
        session=main.thread.session.hex() if main.thread else "",
        threads=[ThreadSummary(**vars(_summary([line], weigh)), kind=line.kind) for line in others],
        pinned=main.ends[0] in pinned,
    )


def find(listed: Sequence[ListedConversation], wanted: str) -> ListedConversation:
    """By the beginning of its id, or of the id that one of its dead branches or threads once had."""
    if len(wanted) < _LEAST_ID_DIGITS:
        raise UsageError(f"give at least {_LEAST_ID_DIGITS} digits of an id, and not only {wanted!r}")
    digits = wanted.lower()
    found = [each for each in listed if any(conversation_id(end).startswith(digits) for end in each.ends)]
    if len(found) != 1:
        raise UsageError(f"{len(found) or 'no'} conversations have an id that begins with {wanted!r}: see `ls`")
    return found[0]


def find_all(listed: Sequence[ListedConversation], ids: Iterable[str]) -> list[ListedConversation]:
    """Each conversation once, however many of the ids name it."""
    found = [find(listed, wanted) for wanted in ids]
    return list({each.id: each for each in found}.values())


def roots_of(tree: PrefixTree, model: str | None, identity: str | None) -> list[Entry]:
    """The roots that `--model` and `--identity` choose. With neither, that is all of them."""
    roots = list(tree.roots)
    if model is not None:
        roots = [root for root in roots if model_of(root) == model]
        if not roots:
            names = ", ".join(sorted({printable(model_of(root)) for root in tree.roots}))
            raise UsageError(f"no model is called {model!r}; there are: {names or 'none'}")
    if identity is not None:
        roots = [root for root in roots if identity_of(root) == identity.lower()]
        if not roots:
            raise UsageError(f"no identity is called {identity!r}: see `stats`")
    return roots


@dataclass(frozen=True)
class Sharing:
    """How much of a conversation's beginning others have too."""

    id: str
    tokens: int
    others: list[str]  # The ids of those that have all those tokens.


class Sharers:
    """Conversations that may begin as another does. That other may be in another tree."""

    def __init__(self, listed: Sequence[ListedConversation], *, without: Collection[Entry] = ()) -> None:
        """The ends in `without` do not count."""
        self._listed = listed
        self._numbers = {end: number for number, each in enumerate(listed) for end in each.ends if end not in without}
        self._paths = Paths(self._numbers)

    def of(self, id: str, ends: Iterable[Entry]) -> Sharing:
        """For the conversation with this id, by whichever of these ends shares most."""
        overlap = max(map(self._paths.overlap, ends), key=lambda overlap: overlap.tokens)
        if not overlap.tokens:
            return Sharing(id, 0, [])
        numbers = {self._numbers[end] for end in self._paths.ends_beyond(overlap)}
        return Sharing(id, overlap.tokens, [self._listed[number].id for number in sorted(numbers)])


Facts = dict[str, str]  # An identity's settings by name, such as "config.dtype": "float32".


def differences(tree: PrefixTree, listed: Sequence[ListedConversation]) -> dict[str, Facts]:
    """For each identity in use, the facts that tell it from the other identities of its model's name."""
    in_use = {summary.identity for each in listed for summary in (each, *each.threads)}
    by_model = defaultdict[str, dict[str, Facts]](dict)
    # Each salt has a root, and an earlier release's has no facts. One that has them comes later, and wins.
    for root in sorted(tree.roots, key=lambda root: bool(root.description)):
        if identity_of(root) in in_use:
            by_model[model_of(root)][identity_of(root)] = unpack_facts(root.description)
    found: dict[str, Facts] = {}
    for facts_by_identity in by_model.values():
        names = _names_that_differ([facts for facts in facts_by_identity.values() if facts])
        for identity, facts in facts_by_identity.items():
            found[identity] = {name: facts.get(name, "unset") for name in names} if facts else {}
    return found


def _names_that_differ(all_facts: Sequence[Facts]) -> list[str]:
    names = sorted({name for facts in all_facts for name in facts})
    return [name for name in names if len({facts.get(name) for facts in all_facts}) > 1]
