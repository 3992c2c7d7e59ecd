"""A short run of the random comparison with the bare engine. `make campaigns` has the long one."""

import pytest

from . import random_requests, remove_each_remedy
from .random_requests import MOST_READ_RATIO
from .random_scenarios import SCENARIOS, Scenario

SHORT_RUNS = [
    Scenario("dense", slots=2, hides_cache_reuse=True),
    Scenario("window"),
    Scenario("hybrid", slots=2, keys=2, restarts=True, idle_s=0),
    Scenario("hybrid", idle_s=None, names_sessions=True),
]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SHORT_RUNS, ids=str)
def test_serve_answers_as_the_bare_engine_does(each_version, scenario, tmp_path):
    totals = random_requests.run(each_version, scenario, 1, 60, tmp_path)
    assert totals.requests >= 60
    # Requests that are sent together may reach the two servers in different orders. Only a long run evens that out.
    read = totals.read - totals.more_read_at_once
    assert not scenario.is_like_for_like or read <= MOST_READ_RATIO * totals.read_by_bare


def test_each_remedy_that_the_campaign_takes_out_is_still_there():
    for remedy in remove_each_remedy.REMEDIES:
        assert (remove_each_remedy.PACKAGE / remedy.file).read_text("utf-8").count(remedy.code) == 1, remedy.trap
        assert isinstance(remedy.shown_by, str) or remedy.shown_by < len(SCENARIOS)
