"""The index of a bucket: pages that say which conversations it has, by token prefix."""
