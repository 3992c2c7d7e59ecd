"""`drop`, in the bucket: all that is stored from a prompt's last token on goes, as `Index.built_on` has it here."""

from __future__ import annotations

from collections.abc import Iterable

from ...blocks.entry import Entry
from ...blocks.keys import CHUNK
from ...conversations.context import Context
from ...conversations.elsewhere import Forgetting
from ...conversations.index import path_to
from ...conversations.prompt import Prompt
from ...errors import StorageError
from ..client.requests import Requests
from ..context import RemoteContext
from ..index.access import PageChain, change_page, page_after, read_pages
from ..index.pages import Branch, Page
from ..objects import DATA, id_of, name_of
from ..sweeping import Retired, sweep


class Drop(Forgetting):
    """The page that has the prompt's last token is cut. The pages that follow from there are deleted whole."""

    def __init__(self, context: Context, remote: RemoteContext, prompt: Prompt, being_dropped: list[Prompt]) -> None:
        """The prompt is in `being_dropped` until the bucket has been told."""
        self._remote = remote
        self._prompt = prompt
        self._being_dropped = being_dropped
        self._root_key = context.space.root_key(prompt.salt)
        self._chunk_tokens = context.geometry.chunk.tokens
        self._names = PageChain.of_prompt(self._root_key, self._chunk_tokens, prompt, prompt.length).names
        # These two grow across tries, because a try that has failed may have deleted the pages that led to them.
        self._later_pages: set[str] = set()
        self._doomed_ids: set[bytes] = set()

    def include(self, tops: Iterable[Entry]) -> None:
        """A crowded page may have forgotten the way to these entries, and an upload may have stopped half-way."""
        for top in tops:
            for entry in top.subtree():
                self._doomed_ids.add(id_of(entry.key))
                if entry.kind == CHUNK and not any(child.kind == CHUNK for child in entry.children):
                    names = PageChain.of_path(self._root_key, self._chunk_tokens, path_to(entry)).names
                    self._later_pages.update(names[len(self._names) :])

    def finish(self) -> None:
        uploader = self._remote.uploader
        self._being_dropped.append(self._prompt)
        try:
            uploader.wait_for_chore(uploader.add_chore(self._run, is_vital=True))
        except StorageError as error:
            raise StorageError(f"it is dropped here, but not yet from the bucket: {error}") from None

    def _run(self, requests: Requests) -> None:
        """The first page is changed last, so that a second try finds its way again."""
        first_name = self._names[-1]
        self._remote.garbage.sweep_all(requests)  # A replaced tail has some of the dropped tokens too.
        first = read_pages(requests, [first_name])[0].page
        staying: set[bytes] = set()
        if first:
            staying = self._cut(first).named_ids()
            self._follow(first_name, first)
            sweep(requests, [Retired(first_name, (id,)) for id in first.retired])  # Other machines' tails.
        seen: set[str] = set()
        while names := list(self._later_pages - seen):
            seen.update(names)
            for name, read in zip(names, read_pages(requests, names), strict=True):
                if read.page:
                    self._follow(name, read.page)
                    self._doomed_ids.update(read.page.retired)
        objects = [name_of(self._root_key, DATA, id) for id in self._doomed_ids - staying]
        requests.delete([*objects, *self._later_pages])
        change_page(requests, first_name, self._cut)
        self._being_dropped.remove(self._prompt)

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
