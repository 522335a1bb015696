"""Turns logits into tokens and log-probabilities, on the device that holds the logits.

Everything here comes in two halves. The first queues work on the device and returns tensors without waiting for
them. The second, a `read` method, makes Python values of those tensors once a `HostTransfer` has fetched them.
"""
