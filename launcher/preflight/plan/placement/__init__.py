"""Places all of a host's models on its devices. `place.py` has the one function that does so, and it is pure.

Each shard gets a *claim* on its device, and the `Ledger` knows which claims must fit together. The running models that
a reload does not concern keep theirs. The others are packed with small caches, which then grow into what is left.
"""
