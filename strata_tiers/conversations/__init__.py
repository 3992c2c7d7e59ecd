"""From tokens to blocks: the prefix index, checkpoints and live sequences. This layer moves no bytes."""
