"""Passes a request to a routed worker, and the worker's answer back.

    relay.py    one such request: its wait, its retries, its answer and its line in the log
    attempt.py  one connection to the worker
    address.py  which of the worker's paths stands for which of ours
    headers.py  which headers go on, in each direction
    names.py    the model's name in a form or a query

Only the last is imported by a server that has no routed worker.
"""
