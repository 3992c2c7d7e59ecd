"""`drop`, in the bucket: all that is stored from a prompt's last token on goes, as `Index.built_on` has it here."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from ...blocks.entry import Entry
from ...blocks.keys import CHUNK
from ...conversations.context import Context
from ...conversations.elsewhere import Forgetting
from ...conversations.index import path_to
from ...conversations.prompt import Prompt
from ...errors import StorageError
from ..client.requests import Requests
from ..context import RemoteContext
from ..index.access import PageChain, change_page, joined_tokens, page_after, read_pages
from ..index.pages import Branch, Page
from ..objects import DATA, id_of, name_of
from ..sweeping import Retired, sweep
from ..uploads import Chore


@dataclass(frozen=True)
class PendingDrop:
    prompt: Prompt
    chore: Chore


class PendingDrops:
    """What has been dropped here, and is still in the bucket. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._drops: list[PendingDrop] = []

    def add(self, drop: PendingDrop) -> None:
        with self._lock:
            self._drops.append(drop)

    def current(self) -> list[PendingDrop]:
        with self._lock:
            self._drops = [drop for drop in self._drops if not drop.chore.is_done]
            return list(self._drops)

    def that_would_delete(self, last_chunk: Entry) -> list[Chore]:
        """The chores that a new park has to wait for. Comparing only the tokens errs on the side of waiting."""
        drops = self.current()
        token_ids = joined_tokens(path_to(last_chunk)) if drops else b""
        return [drop.chore for drop in drops if token_ids.startswith(drop.prompt.ids)]


class Drop(Forgetting):
    """The page that has the prompt's last token is cut. The pages that follow from there are deleted whole."""

    def __init__(self, context: Context, remote: RemoteContext, prompt: Prompt, pending: PendingDrops) -> None:
        self._remote = remote
        self._prompt = prompt
        self._pending = pending
        self._had_a_copy = False
        self._has_lost_its_way = False
        self._root_key = context.space.root_key(prompt.salt)
        self._chunk_tokens = context.geometry.chunk.tokens
        self._names = PageChain.of_prompt(self._root_key, self._chunk_tokens, prompt, prompt.length).names
        # These two grow across tries, because a try that has failed may have deleted the pages that led to them.
        self._later_pages: set[str] = set()
        self._doomed_ids: set[bytes] = set()

    def include(self, tops: Iterable[Entry]) -> None:
        """A crowded page may have forgotten the way to these entries, and an upload may have stopped half-way."""
        for top in tops:
            self._had_a_copy = True
            for entry in top.subtree():
                self._doomed_ids.add(id_of(entry.key))
                if entry.kind == CHUNK and not any(child.kind == CHUNK for child in entry.children):
                    names = PageChain.of_path(self._root_key, self._chunk_tokens, path_to(entry)).names
                    self._later_pages.update(names[len(self._names) :])

    def finish(self) -> None:
        uploader = self._remote.uploader
        chore = uploader.add_chore(self._run, is_vital=True)
        self._pending.add(PendingDrop(self._prompt, chore))
        try:
            uploader.wait_for_chore(chore)
        except StorageError as error:
            raise StorageError(f"it is dropped here, but not yet from the bucket: {error}") from None
        if self._has_lost_its_way:
            raise StorageError(
                "a page of the bucket's index is damaged, so some of the conversation may still be there: "
                "use `strata-tiers ls` and `rm` on the bucket's URL"
            )

    def _run(self, requests: Requests) -> None:
        """The first page is changed last, so that a second try finds its way again."""
        first_name = self._names[-1]
        self._remote.garbage.sweep_all(requests)  # A replaced tail has some of the dropped tokens too.
        (first,) = self._read(requests, [first_name])
        staying: set[bytes] = set()
        if first:
            staying = self._cut(first).named_ids()
            self._follow(first_name, first)
            sweep(requests, [Retired(first_name, (id,)) for id in first.retired])  # Other machines' tails.
        seen: set[str] = set()
        while names := list(self._later_pages - seen):
            seen.update(names)
            for name, page in zip(names, self._read(requests, names), strict=True):
                if page:
                    self._follow(name, page)
                    self._doomed_ids.update(page.retired)
        objects = [name_of(self._root_key, DATA, id) for id in self._doomed_ids - staying]
        requests.delete([*objects, *self._later_pages])
        change_page(requests, first_name, self._cut)

    def _read(self, requests: Requests, names: list[str]) -> list[Page | None]:
        """Without a copy of its own, a machine cannot know which pages follow a damaged one."""
        replies = read_pages(requests, names)
        if not self._had_a_copy and any(read.stored and not read.page for read in replies):
            self._has_lost_its_way = True
        return [read.page for read in replies]

    def _follow(self, name: str, page: Page) -> None:
        """Collect what goes of a page's branches, and the pages in which those go on."""
        for branch in page.branches:
            if self._is_built_on_prompt(page, branch):
                self._doomed_ids |= branch.ids - self._rest_of(page, branch).ids
                if page.end_of(branch) == page.end:
                    self._later_pages.add(page_after(name, branch))

    def _is_built_on_prompt(self, page: Page, branch: Branch) -> bool:
        prompt = self._prompt
        if page.start >= prompt.length:  # Its name says that it follows the whole prompt.
            return True
        return prompt.agreement(page.start, branch.token_ids, branch.media_hashes) >= prompt.length

    def _rest_of(self, page: Page, branch: Branch) -> Branch:
        """The chunk that holds the prompt's last token stays only if it carries an earlier state."""
        if not self._is_built_on_prompt(page, branch):
            return branch
        staying_tokens = self._prompt.length - 1
        whole_chunks = staying_tokens // self._chunk_tokens
        boundary = whole_chunks * self._chunk_tokens
        if any(boundary < state.position <= staying_tokens for state in branch.states):
            return page.cut(branch, whole_chunks + 1, staying_tokens)
        return page.cut(branch, whole_chunks, boundary)

    def _cut(self, page: Page) -> Page:
        return page.with_branches(self._rest_of(page, branch) for branch in page.branches)
