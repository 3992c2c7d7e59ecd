"""The remote tier's arena: a bucket in object storage. docs/format.md describes what is in it."""
