"""The host's own tests, with the arrays on a device."""

from tests.test_live import *  # noqa: F403
from tests.test_park_restore import *  # noqa: F403
