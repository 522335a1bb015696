"""Turns logits into tokens and log-probabilities, on the device that holds the logits.

Everything here comes in two halves. The first queues work on the device, with a copy of its results to the host, and
does not wait. The second, a `read` method, makes Python values of that copy once the device has finished.
"""
