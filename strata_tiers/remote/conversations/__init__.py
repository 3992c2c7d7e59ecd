"""The four verbs of conversations/elsewhere.py, for a cache that has a bucket."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...blocks.entry import Entry
from ...conversations.context import Context
from ...conversations.elsewhere import Elsewhere, Forgetting, Inquiry, Receipt
from ...conversations.prompt import Prompt
from ..context import RemoteContext
from ..uploader import Uploader
from ..uploads import Upload
from .dropping import Drop
from .fetching import Fetch
from .publishing import publish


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
        self._being_dropped: list[Prompt] = []  # Dropped here, though the bucket may still have them.
        remote.uploader.resume(context.space.owns, partial(publish, context, remote, 0, ()))

    def ask(self, prompt: Prompt, *, with_sides: bool) -> Inquiry:
        most_tokens = prompt.length - 1
        step = self._context.geometry.chunk.tokens
        for dropped in list(self._being_dropped):
            if prompt.shared_with(dropped) == dropped.length:  # What was dropped must not come back meanwhile.
                most_tokens = min(most_tokens, (dropped.length - 1) // step * step)
        return Fetch(self._context, self._remote, prompt, most_tokens, with_sides)

    def publish(self, tokens: int, ends: Sequence[Entry]) -> Receipt:
        uploader = self._remote.uploader
        if not tokens:
            return _UploadReceipt(uploader, None)
        upload = uploader.add(ends[0], ends, partial(publish, self._context, self._remote, tokens, ends))
        return _UploadReceipt(uploader, upload)

    def forget(self, prompt: Prompt) -> Forgetting:
        if not prompt.length:
            return Forgetting()
        return Drop(self._context, self._remote, prompt, self._being_dropped)
