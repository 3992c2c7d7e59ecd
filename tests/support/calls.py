"""Counts Python's work, which unlike its time repeats exactly."""

import cProfile
import gc


def calls_in(function):
    """cProfile's total of calls."""
    gc.collect()
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())
