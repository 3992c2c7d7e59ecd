"""What the tier did for one request, in tokens, for `strata-tiers stats`."""

from __future__ import annotations

from ...backend import Backend
from ...values import Chain
from .bucket_lookup import GROUP_BYTES


class RequestTokens:
    """vLLM asks the tier only about what its own memory lacks, so only those tokens count."""

    def __init__(self) -> None:
        self.positions: Chain = {}  # The token at which each key's chunk ends. Empty until vLLM has asked.
        self.loaded_keys: set[bytes] = set()
        self._first_asked = b""

    def begin(self, positions: Chain, first_asked: bytes) -> None:
        self.positions = positions
        self._first_asked = first_asked

    def count_in(self, backend: Backend) -> None:
        """It goes by the first group of layers that was asked about. A key ends with the number of its group."""
        if self._first_asked not in self.positions:
            return
        group = self._first_asked[-GROUP_BYTES:]
        chain = sorted((key for key in self.positions if key.endswith(group)), key=self.positions.__getitem__)
        first = chain.index(self._first_asked)
        start = self.positions[chain[first - 1]] if first else 0
        loaded_end = start
        for key in chain[first:]:
            if key not in self.loaded_keys:
                break
            loaded_end = self.positions[key]
        reason = "end" if loaded_end else "miss"
        backend.count_request(self.positions[chain[-1]] - start, loaded_end - start, reason)
