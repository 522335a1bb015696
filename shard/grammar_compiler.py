"""How the helpers and the shards both run llguidance's compiler."""

import threading
from concurrent.futures import ThreadPoolExecutor

# The compiler recurses once per reference, and a schema of the largest allowed size can chain thousands.
_STACK_BYTES = 512 << 20
_MAX_ERROR_CHARACTERS = 300


def compiler_threads(count: int) -> ThreadPoolExecutor:
    """A pool whose threads have stacks that are deep enough for the compiler."""
    pool = ThreadPoolExecutor(count, "grammar")
    # The stack size is a setting of the whole process, and a pool starts a thread only when all its others are busy.
    # So keep each one busy until all have started, and then put the setting back.
    all_started = threading.Barrier(count)
    usual_stack_bytes = threading.stack_size(_STACK_BYTES)
    for _ in range(count):
        pool.submit(all_started.wait)
    threading.stack_size(usual_stack_bytes)
    return pool


def first_line(error: str) -> str:
    """The part of a compiler's error that is fit to show. The rest quotes the grammar and the text."""
    line = error.strip().partition("\n")[0]
    return line[:_MAX_ERROR_CHARACTERS]
