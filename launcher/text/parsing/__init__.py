"""Splits an answer into reasoning, content and calls while it streams.

The parsers are generators, which read like those for a whole text, and pause wherever more text could change their
mind. So how the text is cut never changes the result. What they hold back is bounded, and so is the work for a token.
"""
