"""The remote tier: a bucket in object storage, through which machines share what they have parked.

It uses the block manager as any caller does, and the manager does not know of it. The backend hands it to the code
for conversations and for values, which knows only the verbs in its own elsewhere.py.

docs/remote-internals.md explains the design.

    tier.py             what the backend holds
    conversations/      ask, fetch, publish and forget, for tokens
    values.py           the same for an engine's own keys
    index/              the pages by which a prompt is found
    reading.py          one call's reads, under one deadline
    uploader.py         the thread that does all writing, with sending.py and sweeping.py
    objects.py          the names and the content of objects
    client/             requests to S3, GCS, Azure or a folder
"""

from .tier import open_remote

__all__ = ["open_remote"]
