"""The other tests' comparison of two answers must be able to tell two conversations apart."""

from itertools import combinations

import pytest

from ..support.servers import logprob_gap
from .chats import FLASH, QUANTISED, SYSTEM, rounding_with, user


@pytest.mark.parametrize(("kind", "flags"), [("dense", ""), ("window", FLASH), ("hybrid", QUANTISED)])
def test_no_two_conversations_pass_for_the_same(engine, kind, flags):
    plain = engine(kind, flags)
    answers = [plain.chat([SYSTEM, user(100, seed)]) for seed in range(16)]
    assert min(logprob_gap(one.logprobs, other.logprobs) for one, other in combinations(answers, 2)) > rounding_with(
        flags
    )


def test_a_near_tie_ends_the_comparison_and_nothing_else_does():
    tie, tipped, other = {1: -0.700, 2: -0.701}, {1: -0.701, 2: -0.700}, {3: -0.1, 4: -3.0}
    assert logprob_gap([tie, other], [tipped, tie]) == pytest.approx(0.001)
    assert logprob_gap([tie, other], [tie, tie]) > 2
    assert logprob_gap([tie], [tie, tie]) > 2
