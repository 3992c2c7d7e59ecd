"""Conversations in a bucket. Keys cover content, so a machine finds them through an index by token prefix."""
