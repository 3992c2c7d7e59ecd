"""The four verbs of conversations/elsewhere.py, for a cache that has a bucket."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...blocks.entry import Entry
from ...blocks.keys import CHUNK
from ...conversations.context import Context
from ...conversations.elsewhere import Elsewhere, Forgetting, Inquiry, Receipt
from ...conversations.index import state_chain
from ...conversations.prompt import Prompt
from ..context import RemoteContext
from ..uploader import Uploader
from ..uploads import Upload
from .dropping import Drop, PendingDrops
from .fetching import Fetch
from .publishing import send_conversation


class _UploadReceipt(Receipt):
    def __init__(self, uploader: Uploader, upload: Upload | None) -> None:
        self._uploader = uploader
        self._upload = upload  # None for a park that has kept nothing.

    def wait(self) -> None:
        if self._upload:
            self._uploader.wait_for_upload(self._upload)


class ConversationsInBucket(Elsewhere):
    def __init__(self, context: Context, remote: RemoteContext) -> None:
        self._context = context
        self._remote = remote
        self._drops = PendingDrops()
        self._send = partial(send_conversation, context, remote)
        remote.uploader.resume(context.space.owns, self._send)

    def ask(self, prompt: Prompt, *, with_sides: bool) -> Inquiry:
        most_tokens = prompt.length - 1
        step = self._context.geometry.chunk.tokens
        for drop in self._drops.current():
            if prompt.shared_with(drop.prompt) == drop.prompt.length:  # What was dropped must not come back meanwhile.
                most_tokens = min(most_tokens, (drop.prompt.length - 1) // step * step)
        return Fetch(self._context, self._remote, prompt, most_tokens, with_sides)

    def publish(self, tokens: int, ends: Sequence[Entry]) -> Receipt:
        uploader = self._remote.uploader
        if not tokens:
            return _UploadReceipt(uploader, None)
        chunks = [entry for entry in ends if entry.kind == CHUNK]
        attached = [entry for entry in ends if entry.kind != CHUNK]
        # A park for which there was no room has no chunk of its own, only the earlier state that it resumes from.
        last_chunk = chunks[0] if chunks else state_chain(attached[-1])[0].parent
        assert last_chunk
        upload = Upload(last_chunk, self._send, attached, tokens, after=self._drops.that_would_delete(last_chunk))
        return _UploadReceipt(uploader, uploader.add(upload))

    def forget(self, prompt: Prompt) -> Forgetting:
        if not prompt.length:
            return Forgetting()
        return Drop(self._context, self._remote, prompt, self._drops)
