"""Finds a bucket's copies of the conversations that `rm` has taken from a directory.

The bucket may have a conversation at another turn, and in another machine's bytes. So copies are found by their tokens:

    the directory had       o--o--o--o
    an earlier turn         o--o              goes, unless a conversation that stays in the directory begins with it
    a later turn            o--o--o--o--o     goes if it is the only one that goes on from there, or has the same title
    a parted turn           o--o--o--p--p     goes if `ls` would list the two as one conversation
    another chat            o--o--x--x        stays, and so does what it shares

A client's session is found by its label too, with the threads that only other machines have seen.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

from ...blocks.descriptions import unpack_thread
from ...blocks.entry import KEPT, Entry
from ...blocks.keys import CHUNK, OPAQUE
from ...blocks.walking import attachments_of, links_to, root_of
from ...remote.objects import id_of
from ..branches import is_dead_branch, title_of
from ..erasing import Erased, remove_conversations
from ..inventory import ListedConversation, Sharers, Sharing, conversations
from ..paths import Paths
from ..place import StoredTree

_MOST_COMPARED = 8  # Of the removed ends that are equally close to one in the bucket.


class ErasingCopies:
    """A removal for a bucket. Afterwards `shared` says what the bucket still has of the directory's conversations."""

    def __init__(self, erased: Erased) -> None:
        self.erased = erased
        self.shared: list[Sharing] = []
        self._removed = Paths(erased.ends)
        self._staying = Paths(erased.staying_ends)
        self._removed_titles = {erased.titles[end] for end in erased.ends} - {b""}
        self._staying_titles = {erased.titles[end] for end in erased.staying_ends} - {b""}

    def remove_from(self, stored: StoredTree) -> None:
        for chunk in stored.tree.find(id_of(each.key) for each in self.erased.loose_chunks):
            if not chunk.children:  # Otherwise another machine has it in a chain.
                stored.tree.remove(chunk)
        listed = conversations(stored.tree)
        by_tokens = [
            *self._earlier_turns(listed),
            *self._later_turns(listed),
            *self._parted_turns(listed),
            *self._other_turns_as_files(listed),
        ]
        ends = {end for end in by_tokens if not self._belongs_to_one_that_stays(end)}
        ends.update(self._threads_of_sessions(listed))
        spared = {link for link in links_to(ends) if link.parent and self._staying.covers(link)}
        remove_conversations(stored, listed, ends, spared=spared)
        self.shared = list(self._what_stays(conversations(stored.tree)))

    def _threads_of_sessions(self, listed: Sequence[ListedConversation]) -> Iterator[Entry]:
        """A session that was named goes under every model. One that went with a model goes only under that."""
        named = {each.session for each in self.erased.named}
        root_ids = defaultdict[str, set[bytes]](set)
        for each in self.erased.listed:
            root_ids[each.session].update(id_of(root_of(end).key) for end in each.ends if end in self.erased.ends)
        for each in listed:
            if each.session:
                for end in each.ends:
                    if each.session in named or root_of(end).key in root_ids[each.session]:
                        yield end

    def _earlier_turns(self, listed: Sequence[ListedConversation]) -> Iterator[Entry]:
        """The very same turn counts too, and so does an upload that was cut off before its labelled end."""
        for each in listed:
            earlier = [end for end in each.ends if self._removed.covers(end) and not unpack_thread(title_of(end))]
            yield from earlier
            # A bare system prompt can be listed as a dead branch of any chat, so that alone proves nothing.
            own = [end for end in earlier if not self._staying.covers(end)]
            latest = each.ends[0]
            if own and not each.session and (latest in own or title_of(latest) in self._removed_titles):
                yield from each.ends

    def _later_turns(self, listed: Sequence[ListedConversation]) -> Iterator[Entry]:
        owners = {end: each for each in listed for end in each.ends}
        in_bucket = Paths(owners)
        for end in self.erased.ends:
            if not in_bucket.covers(end):
                continue
            overlap = in_bucket.overlap(end)
            candidates = {owners[other].id: owners[other] for other in in_bucket.ends_beyond(overlap)}
            going_on = [each for each in candidates.values() if not self._is_this_or_an_earlier_turn(each, end)]
            is_the_only_one = len(going_on) == 1 and not self._is_a_shared_prefix(end, overlap.links)
            our_title = self.erased.titles[end]
            for each in going_on:
                their_title = title_of(each.ends[0])
                is_same = their_title == our_title if our_title and their_title else is_the_only_one
                if is_same and not each.session:
                    yield from each.ends

    def _is_this_or_an_earlier_turn(self, conversation: ListedConversation, end: Entry) -> bool:
        latest = conversation.ends[0]
        return latest.position <= end.position and self._removed.covers(latest)

    def _is_a_shared_prefix(self, end: Entry, links_in_bucket: Sequence[Entry]) -> bool:
        """Whether a removed end is known to be where chats begin, as a system prompt is, and not where one stopped."""
        longer_ends = self._removed.ends_beyond(self._removed.overlap(end))
        if self._staying.covers(end) or any(other.position > end.position for other in longer_ends):
            return True
        hanging = (each for link in links_in_bucket for each in attachments_of(link))
        return any(each.flags & KEPT and each.position == end.position for each in hanging)

    def _parted_turns(self, listed: Sequence[ListedConversation]) -> Iterator[Entry]:
        """A client that drops the model's thinking makes no turn a prefix of the next."""
        removed_ends_beyond = cache(self._removed.ends_beyond)  # All chats under a system prompt have one overlap.
        for each in listed:
            for end in each.ends:
                overlap = self._removed.overlap(end)
                if each.session or end.kind != CHUNK or not 0 < overlap.tokens < end.position:
                    continue
                if self._would_be_one_row(end, overlap.tokens, removed_ends_beyond(overlap)):
                    yield from each.ends
                    break

    def _would_be_one_row(self, end: Entry, shared: int, removed_ends: Sequence[Entry]) -> bool:
        title = title_of(end)
        titles = self.erased.titles
        parting = (ours for ours in removed_ends if ours.position > shared)
        for ours in islice((each for each in parting if not title or titles[each] in (title, b"")), _MOST_COMPARED):
            if ours.parked_at < end.parked_at:
                is_one = is_dead_branch(ours, end, shared, titles[ours], title)
            else:
                is_one = is_dead_branch(end, ours, shared, title, titles[ours])
            if is_one:
                return True
        return False

    def _other_turns_as_files(self, listed: Sequence[ListedConversation]) -> Iterator[Entry]:
        """Where an engine saves a whole file at each turn, only the title shows that two are of one conversation."""
        erased = self.erased
        files = {(id_of(root_of(end).key), erased.titles[end]) for end in erased.ends if end.kind == OPAQUE}
        for each in listed:
            end = each.ends[0]
            if not each.session and title_of(end) and (root_of(end).key, title_of(end)) in files:
                yield end

    def _belongs_to_one_that_stays(self, end: Entry) -> bool:
        """The bucket has other turns than the directory, and so may group them otherwise."""
        if self._staying.covers(end) and title_of(end) in self._staying_titles:
            return True
        return self._staying.overlap(end).tokens > self._removed.overlap(end).tokens

    def _what_stays(self, left: Sequence[ListedConversation]) -> Iterator[Sharing]:
        """Of a conversation that was named, whatever stays. Of any other, only if it stays whole or under its title."""
        sharers = Sharers(left)
        named_ids = {each.id for each in self.erased.named}
        titles = {each.id: each.title for each in left}
        for each in self.erased.listed:
            ends = [end for end in each.ends if end in self.erased.ends]
            if not ends:
                continue
            sharing = sharers.of(each.id, ends)
            stays_whole = sharers.of(each.id, [ends[0]]).tokens == ends[0].position
            has_namesake = bool(each.title) and any(titles[other] == each.title for other in sharing.others)
            if sharing.tokens and (each.id in named_ids or stays_whole or has_namesake):
                yield sharing
