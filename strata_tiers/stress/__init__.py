"""`strata-tiers stress`: runs the cache hard on this machine, and checks every byte that comes back.

plan.py sizes a run. supervisor.py starts and kills worker processes (worker.py), each of which drives a synthetic
engine (engine.py, with its KV from synthetic.py). On a GPU, ordering.py also looks for missing waits between streams.
"""
