"""Values under an engine's own keys, for adapters that have no tokens to give. Nothing here is public.

A key names its value, so storing under a key that is there changes nothing. There are two stores:
- `ChunkStore` keeps chunks of one size, such as vLLM's.
- `BlobStore` keeps values of any size, such as whole slot files and small notes.
"""

from .blobs import BlobStore
from .chunks import Buffers, Chain, ChunkStore, Presence

__all__ = ["BlobStore", "Buffers", "Chain", "ChunkStore", "Presence"]
