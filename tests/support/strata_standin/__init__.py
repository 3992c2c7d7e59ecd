"""Stands in for Strata, from what its source says of its routes, its memory and its session file. It is not Strata.

    python -m tests.support.strata_standin --engine strata --config FILE [--port N] [--slot-save-path FOLDER] ...

It takes Strata's own flags and config keys. What only a stand-in needs is under "stand_in" in the config: see
`engine.Settings`. A token is a byte. The KV is a hash of the tokens so far and a reply is a hash of the KV, so a wrong
byte changes the reply.
"""
