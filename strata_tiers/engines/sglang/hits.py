"""How many of a prompt's pages can be restored, from the directory or the bucket.

SGLang has two main rules for a pool. With `all_pages`, a hit needs every page up to its end. With `trailing_pages`,
which is for a sliding window or a recurrent state, it needs only the last few. Those were stored only where a request
ended, so a hit of 37 pages may be possible where one of 36 is not. A third rule, `block_groups`, is for optional pools
on NPUs, which we never restore.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...values import PageStore

_MOST_PAGES_BACK = 30  # A bucket is asked for a window or a state only this far before the end of the hit.


def leading_pages(store: PageStore, keys: Sequence[bytes], least_gain_pages: int) -> int:
    """The bucket is asked only if it could add `least_gain_pages`."""
    count = store.count_stored(keys)
    if store.can_ask_elsewhere and len(keys) - count >= max(1, least_gain_pages):
        count += store.reach_elsewhere(keys[count:])
    return count


def ends_of_windows(store: PageStore, keys: Sequence[bytes], window_pages: int) -> set[int]:
    """Each number of pages whose last `window_pages` are all stored."""
    present = [store.has(key) for key in keys]
    if store.can_ask_elsewhere and not all(present[-window_pages:]):
        near_end = range(max(0, len(keys) - window_pages - _MOST_PAGES_BACK), len(keys))
        lacking = [index for index in near_end if not present[index]]
        for index, is_there in zip(lacking, store.has_elsewhere([keys[index] for index in lacking]), strict=True):
            present[index] = is_there
    ends = set()
    run = 0
    for count, is_present in enumerate(present, 1):
        run = run + 1 if is_present else 0
        if run >= min(window_pages, count):
            ends.add(count)
    return ends
