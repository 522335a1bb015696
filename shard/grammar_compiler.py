"""How the router and the shards both run llguidance's compiler."""

import threading
from concurrent.futures import ThreadPoolExecutor

# The compiler recurses once per reference, and a schema of the largest allowed size can chain thousands.
_STACK_BYTES = 512 << 20
_THREADS = 2


def compiler_threads() -> ThreadPoolExecutor:
    pool, all_started = ThreadPoolExecutor(_THREADS, "grammar"), threading.Barrier(_THREADS)
    usual = threading.stack_size(_STACK_BYTES)
    for _ in range(_THREADS):
        pool.submit(all_started.wait)
    threading.stack_size(usual)
    return pool


def first_line(error: str) -> str:
    """The rest quotes the grammar and the text."""
    return error.strip().partition("\n")[0][:300]
