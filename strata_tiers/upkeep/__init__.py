"""Listing, verifying, pruning and removing, over a directory or a bucket. No engine is needed.

Either kind of place shows what it holds as a prefix tree, and can make a change to that tree real. All else works on
the tree, and so is written once.

    place.py            what a place must do, and what a removal may ask of it
    directory.py        a cache directory as a place
    bucket/             a bucket as a place
    inventory.py        the rows of `ls`, which are grouped by branches.py and sessions.py
    paths.py            compares conversations by their tokens, also across two trees
    pruning.py          the removals of `prune` and `verify --repair`
    erasing.py          the removal of `rm`, with shared_states.py
    pinning.py          `pin` and `unpin`
    exporting.py        `export`, into the file of export_file.py
    importing.py        `import`, with recutting.py for another size of block
    identities.py       how a model's identities differ
    overview.py         the rows of the status page
"""
