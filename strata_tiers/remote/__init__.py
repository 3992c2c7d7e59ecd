"""The remote tier: a bucket that several machines share."""
