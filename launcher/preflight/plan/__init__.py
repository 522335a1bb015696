"""Turns config, hardware and checkpoint headers into a plan. Pure, so that any decision can be tested anywhere."""
