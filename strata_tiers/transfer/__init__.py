"""Moves and hashes bytes between the disk, RAM, the cards and the engine's arrays. This layer knows no keys.

The words that all of its modules use:

- A view is one of the engine's arrays, reduced to an address and strides (views.py).
- A piece is a stretch of a block whose bytes belong to one view. A pattern lists a block's pieces, and the origin is
  the token at which the block's entry begins (jobs.py).
- To gather is to copy from the arrays into blocks, as a park does. To scatter is the reverse, as in a restore.
- A window is a batch of blocks that one kernel moves. A live sequence's resident window is something else: its latest
  rows, kept in VRAM (window.py).

Where to read on:

- On the host, a copier runs jobs: jobs.py defines both, and native.py and portable.py are the two copiers.
- Parks and restores on a card: devices.py, then link.py. digests.py hashes there, and arrival.py restores by layer.
- Live sequences on a card: resident.py. planned.py makes their reads and appends fit for CUDA graphs.
- device.py says what all of these need from a card, and cuda/ provides it.
"""
