"""Listing, verifying, pruning and removing, over a directory or a bucket. No engine is needed."""
