"""The host's own tests, with the arrays on a device."""

from tests.conversations.test_live import *  # noqa: F403
from tests.conversations.test_park_restore import *  # noqa: F403
