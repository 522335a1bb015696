"""Importing this does the slow part of Triton's first launch that needs no GPU, so that a spare can do it ahead."""

from triton.runtime import cache

cache.triton_key()  # It hashes the compiler, some hundred megabytes, to name what is in the cache of compiled kernels.
