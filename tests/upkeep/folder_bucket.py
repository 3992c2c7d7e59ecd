"""A bucket in a folder, for tests that need no network. A test module imports the fixtures."""

import itertools

import pytest

from strata_tiers.remote.index.encoding import pack_page, unpack_page


def packed(ids):
    return b"".join(each.to_bytes(4, "little") for each in ids)


class FolderBucket:
    def __init__(self, path):
        self.path = path
        self.url = path.as_uri()

    def names(self, folder=""):
        names = [path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()]
        return sorted(name for name in names if f"/{folder}" in name)

    def get(self, name):
        return (self.path / name).read_bytes()

    def put(self, name, data):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def delete(self, names):
        for name in names:
            (self.path / name).unlink()

    def pages(self):
        """By name, the first of a conversation first."""
        pages = {name: unpack_page(name, self.get(name)) for name in self.names("index")}
        return dict(sorted(pages.items(), key=lambda item: item[1].start))

    def put_page(self, name, page):
        self.put(name, pack_page(name, page))

    def readable(self):
        """All that a reader could search: the objects as they are, and the pages decoded."""
        branches = (branch for page in self.pages().values() for branch in page.branches)
        return b"".join([*map(self.get, self.names()), *(branch.token_ids + branch.title for branch in branches)])

    def has_any_of(self, ids):
        """Whether any three consecutive tokens of these can be read in the bucket."""
        readable = self.readable()
        return any(packed(ids[at : at + 3]) in readable for at in range(len(ids) - 2))


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("obstore")
    (tmp_path / "bucket").mkdir()
    return FolderBucket(tmp_path / "bucket")


@pytest.fixture
def machine(folder, start, tmp_path):
    """Opens an engine with a directory of its own, on the test's folder."""
    numbers = itertools.count()

    def machine(*arguments, **settings):
        own = {"directory": tmp_path / f"kv{next(numbers)}", "remote": folder.url, "remote_min_tokens": 1}
        return start(*arguments, **own | settings)

    return machine
