"""Slot files in the cache, as rows or whole. It knows nothing of HTTP."""
