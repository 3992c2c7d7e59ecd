"""The index of a bucket, by which a prompt's longest stored prefix is found without a listing.

The index is cut into pages of about 512 tokens. A page is named by a hash of all the tokens before it, and lists the
branches that go on from there. So a prompt's pages exist up to where it parts from everything stored, and a binary
search finds the last of them. Each branch names all the objects of its path, so no earlier page has to be read.
"""
