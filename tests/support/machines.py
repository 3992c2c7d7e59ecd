"""Engines that share a bucket. A test module imports the two fixtures, or has a conftest that does."""

import itertools

import pytest

from strata_tiers.blocks.keys import CHUNK
from strata_tiers.remote.index import pages
from strata_tiers.remote.objects import DATA, name_of

PAGE = 64  # Four chunks, as with a real model.


@pytest.fixture(autouse=True)
def short_pages(monkeypatch, request):
    if "format" not in request.module.__name__:
        monkeypatch.setattr(pages, "PAGE_TOKENS", PAGE)


@pytest.fixture
def machine(bucket, start, tmp_path):
    """Opens an engine with a directory of its own, on the test's bucket."""
    numbers = itertools.count()

    def machine(*arguments, **settings):
        own = {"directory": tmp_path / f"kv{next(numbers)}", "remote": bucket.url, "remote_min_tokens": 1}
        return start(*arguments, **own | settings)

    yield machine
    bucket.network.heal()


def names(engine, kind=CHUNK):
    """The names that an engine's entries have as objects in a bucket, in the order of their positions."""
    entries = sorted((each for each in engine.shared.tree.entries.values() if each.kind == kind), key=_order)
    return [name_of(list(entry.lineage())[-1].key, DATA, entry.key) for entry in entries]


def _order(entry):
    return entry.position, len(list(entry.lineage()))


def share(engine, ids, **more):
    """Parks, and waits until the park is in the bucket."""
    parked = engine.park(ids, **more)
    parked.wait(remote=True)
    return parked


def sent(requests):
    """Those requests that uploaded an entry's data."""
    return [each for each in requests if each.method == "PUT" and "/data/" in each.path]
