"""The status page's rows are made in one pass. `show`, which compares each conversation with all, is their oracle."""

import random

import pytest

from strata_tiers.tiers import history
from strata_tiers.upkeep.overview import overview

from ..support.engine import ATTENTION, HYBRID, tokens

DAY_NS = 86_400 * 10**9


@pytest.mark.parametrize("seed", range(6))
def test_each_row_says_what_show_says(start, run, directory, seed):
    rng = random.Random(seed)
    chats = [tokens(40)]
    with start([ATTENTION, HYBRID][seed % 2]) as engine:
        for number in range(25):
            earlier = rng.choice(chats)
            chats.append(earlier[: rng.randrange(len(earlier) + 1)] + tokens(rng.randrange(40), number + 1))
            engine.park(chats[-1], title=f"Chat {rng.randrange(15)}", salt=rng.choice("aaab")).wait()
    rows = overview(directory)
    assert [row.id for row in rows] == [row["id"] for row in run("ls", directory)["conversations"]]
    assert any(row.shared_tokens % 16 for row in rows)
    for row in rows:
        shown = run("show", directory, row.id)
        assert row.checkpoints == sorted({each["tokens"] for each in shown["checkpoints"]})
        assert row.shared_tokens == shown["shared"]["tokens"]
        assert row.shared_with in ({other.title for other in rows if other.id in shown["shared"]["others"]} or {""})


def test_the_counters_keep_their_totals_and_only_the_latest_days_and_clients():
    counters = history.unpack(None)
    for day in range(1, 41):
        counters += history.counts_of_request(100, 60, "end", 1.5, f"key{day % 20}", day * DAY_NS)
        counters = history.unpack(history.pack(counters))
    assert history.totals_of(counters) == history.Totals(40, 2400, 1600, 60.0)
    assert list(history.totals_by_day(counters).values()) == [history.Totals(1, 60, 40, 1.5)] * 30
    assert [history.totals_of(counters, client).requests for client in ("key0", "key5", "key4")] == [1, 1, 0]


def test_a_new_client_gets_its_totals_beside_busier_ones():
    counters = history.unpack(None)
    for client in [*"abcdefghijklmnop" * 2, *["new"] * 5]:
        counts = history.counts_of_request(1, 0, "end", 0, client, DAY_NS)
        counters = history.unpack(history.pack(counters + counts, counts))
    assert history.totals_of(counters, "new").requests == 5
