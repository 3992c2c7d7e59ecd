"""`drop`, in the bucket: the same entries go as `Index.built_on` names here."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ...blocks.entry import Entry
from ...blocks.keys import CHUNK
from ...conversations.context import Context
from ...conversations.index import path_to
from ...conversations.prompt import Prompt
from ...errors import StorageError
from ..client.requests import Requests
from ..index.pages import Branch, Page, change_page, chunks_per_page, next_page, pages_of_prompt, read_pages
from ..objects import DATA, INDEX, id_of, name_of
from ..tier import Remote
from .publishing import pages_of


class Drop:
    def __init__(self, context: Context, remote: Remote, prompt: Prompt) -> None:
        self._context, self._remote, self._prompt = context, remote, prompt
        self._step, self._root_key = context.geometry.chunk.tokens, context.space.root_key(prompt.salt)
        self._chunks = chunks_per_page(self._step)
        self._tokens = self._chunks * self._step
        names = pages_of_prompt(self._root_key, prompt, prompt.length, self._tokens)
        self._first, self._number = names[-1], len(names) - 1
        self._later: set[str] = set()
        self._ids: set[bytes] = set()

    def note(self, tops: Iterable[Entry]) -> None:
        """What goes here. A crowded page may have forgotten the way to it. Needs a transaction."""
        for entry in (entry for top in tops for entry in top.subtree()):
            self._ids.add(id_of(entry.key))
            if entry.kind == CHUNK and not any(child.kind == CHUNK for child in entry.children):
                self._later.update(pages_of(path_to(entry), self._chunks)[self._number + 1 :])

    def finish(self) -> None:
        """Until the bucket has been told, restores do without what it has of this."""
        self._context.dropping.append(self._prompt)
        try:
            self._remote.wait_for_chore(self._remote.later(self._run, is_vital=True))
        except StorageError as error:
            raise StorageError(f"it is dropped here, but not yet from the bucket: {error}") from None

    def _is_hit(self, page: Page, branch: Branch) -> bool:
        prompt = self._prompt
        return page.start >= prompt.length or (
            prompt.agreement(page.start, branch.token_ids, branch.media_hashes) >= prompt.length
        )

    def _rest_of(self, page: Page, branch: Branch) -> Branch:
        """The chunk that holds the last token stays only for the sake of an earlier state."""
        if not self._is_hit(page, branch):
            return branch
        depth, last = (self._prompt.length - 1) // self._step, self._prompt.length - 1
        if any(depth * self._step < state.position <= last for state in branch.states):
            return page.cut(branch, depth + 1, last)
        return page.cut(branch, depth, depth * self._step)

    def _cut(self, page: Page) -> Page:
        return page.with_branches(map(partial(self._rest_of, page), page.branches))

    def _run(self, requests: Requests) -> None:
        """The first page is changed last, so that a second try finds its way again."""
        names, seen, doomed, staying = [self._first, *self._later], set[str](), self._ids, set[bytes]()
        while names:
            seen.update(names)
            for name, (_, page) in zip(names, read_pages(requests, names), strict=True):
                if not page:
                    continue
                for branch in page.branches:
                    rest = self._rest_of(page, branch).ids
                    doomed |= branch.ids - rest
                    if name == self._first:
                        staying |= rest
                    if self._is_hit(page, branch) and page.end_of(branch) == page.start + self._tokens:
                        after = next_page(bytes.fromhex(name.rpartition("/")[2]), branch.token_ids, branch.media_hashes)
                        self._later.add(name_of(self._root_key, INDEX, after))
            names = list(self._later - seen)
        requests.delete([*(name_of(self._root_key, DATA, id) for id in doomed - staying), *self._later])
        change_page(requests, self._first, requests.read([self._first])[0], self._cut)
        self._remote.sweep(requests)
        self._context.dropping.remove(self._prompt)
