"""The parts of the remote tier that conversations and values share."""

from __future__ import annotations

from ..blocks.manager import BlockManager
from ..config import Config
from .client.bucket import Bucket
from .health import Health
from .reading import BucketReader
from .sweeping import Garbage
from .trust import Trust
from .uploader import Uploader


class RemoteContext:
    def __init__(self, manager: BlockManager, config: Config, bucket: Bucket) -> None:
        self.manager = manager
        self.health = Health()
        self.trust = Trust()
        # A restore takes `remote_timeout_s` at most, so none that has found an object in the index outlasts this.
        self.garbage = Garbage(grace_s=2 * config.remote_timeout_s)
        self.uploader = Uploader(manager, config, bucket, self.health, self.trust, self.garbage)
        self.reader = BucketReader(manager, config, bucket, self.health, self.uploader)
