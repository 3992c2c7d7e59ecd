"""From tokens to entries: the prefix index, checkpoints and live sequences. This layer moves no bytes.

A conversation is stored as a *path* in the manager's prefix tree. Here is one of 350 tokens, where a whole chunk has
100 tokens and a whole side has 200:

    root --- chunk --- chunk --- chunk --- tail
             0-100    100-200   200-300   300-350
                        | |                 | |
                        | state at 130      | state at 350
                        side 0-200          side 200-350

    root    stands for the model, the layout and the salt, and has no bytes
    chunk   the required rows of a fixed number of tokens; a shorter last chunk is a *tail*
    state   what a recurrent model needs to resume at exactly one position; it hangs on the chunk with that position
    side    the optional rows, such as a draft model's, of several chunks; it hangs on the chunk in which it ends

An entry's `position` is the number of tokens from the conversation's start to the entry's end. Conversations that
begin alike share their first chunks. A chunk's *reach* is the position up to which it agrees with a given prompt.

Where to read:

    a restore         restoring.py, which calls resolving.py and then delivering.py; by_layer.py
    a park            parking.py, which calls admission.py and then inserting.py; sources.py, covers.py
    finding a prefix  index.py, and children.py where many conversations branch
    states            checkpoints.py takes and thins them; dead_branches.py and survey.py thin other branches
    a live sequence   live.py; live_blocks.py, block_table.py, selection.py, and plan.py for CUDA graphs
    other machines    elsewhere.py
    shared by all     context.py, geometry.py, prompt.py, arguments.py, tracing.py
"""
