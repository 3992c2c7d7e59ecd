"""Tables of blocks in, bytes moved, hashed and checked out: on the host and on devices. This layer knows no keys."""
