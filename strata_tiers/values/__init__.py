"""Values under an engine's own keys, for adapters that have no tokens to give. Nothing here is public.

A key names its value, so storing under a key that is there changes nothing. There are three stores:
- `ChunkStore` keeps chunks of one size, such as vLLM's.
- `PageStore` keeps pages of one size that are scattered in the engine's memory, such as SGLang's.
- `BlobStore` keeps values of any size, such as whole slot files and small notes.
"""

from .blobs import BlobStore
from .chunks import Buffers, Chain, ChunkStore, Presence
from .pages import Pages, PageStore

__all__ = ["BlobStore", "Buffers", "Chain", "ChunkStore", "PageStore", "Pages", "Presence"]
