"""A blob store with a backend of its own."""

from strata_tiers import Identity
from strata_tiers.backend import Backend


class Blobs:
    """It has the store's methods, and the backend's `stats` and `close`."""

    def __init__(self, config, model="model"):
        self.config = config
        self.backend = Backend(config)
        self._store = self.backend.blobs(Identity(model))
        self.stats = self.backend.stats
        self.close = self.backend.close

    def __getattr__(self, name):
        return getattr(self._store, name)
